"""What the commands that talk to a running gateway share."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from gateway.cli.options import config_option, json_option
from gateway.cli.printing import print_line
from gateway.config.reader import ConfigError
from gateway.config.salvage import salvage_settings
from gateway.config.settings import Settings, load_settings
from gateway.config.units import Address
from gateway.ops.api.client import AdminClient
from gateway.ops.api.operations import STATUS, Operation, Q, R
from gateway.ops.errors import OperationError
from gateway.ops.loaded_files import read_digests
from gateway.ops.loading import load_settings_without_secrets, load_without_secrets
from gateway.ops.presence import is_running
from gateway.ops.reports import Report, StatusRequest

F = TypeVar("F", bound=Callable[..., Any])

COMPARE_SECONDS = 8
KEYS_FOR_THE_API = ("listen", "admin", "secret", "data_dir", "policies")


def gateway_options(command: F) -> F:
    """Adds the parameters `config`, `admin` and `as_json`."""
    admin_option = click.option(
        "--admin",
        type=Address.parse,
        metavar="HOST:PORT",
        help="The gateway's admin address. The default is `admin` in the config.",
    )
    return config_option(admin_option(json_option(command)))


def settings_for_steering(config: Path, admin: Address | None = None, also: tuple[str, ...] = ()) -> Settings:
    """While a gateway runs, a mistake in its config stops a command only if it is in a key that is needed."""
    try:
        return load_settings(config, backends=False)
    except ConfigError as error:
        settings = salvage_settings(config, (*KEYS_FOR_THE_API, *also))
        if settings is None or not (admin or is_running(settings.data_dir)):
            raise
        print_line(f"warning: only a part of the config could be read: {error}", err=True)
        return settings


def connect(config: Path, admin: Address | None) -> AdminClient:
    return AdminClient(settings_for_steering(config, admin), admin)


def ask(config: Path, admin: Address | None, operation: Operation[Q, R], request: Q) -> R:
    return connect(config, admin).ask(operation, request)


def ask_or_read(config: Path, admin: Address | None, operation: Operation[Q, R], request: Q) -> R:
    """If no gateway is running on the config's `data_dir`, this answers from the files."""
    if admin or _has_running_gateway(config):
        return ask(config, admin, operation, request)
    from gateway.app.command_history import answer_from_files  # It is slow to import.

    settings, policies, stand_ins = load_without_secrets(config)
    if stand_ins.names_under("redis", "secret"):
        settings = msgspec.structs.replace(settings, redis=None)
    with stand_ins:
        return asyncio.run(answer_from_files(settings, policies, operation, request))


def _has_running_gateway(config: Path) -> bool:
    settings = salvage_settings(config, ("data_dir",)) or load_settings_without_secrets(config)[0]
    return is_running(settings.data_dir)


def print_warnings(report: Report) -> None:
    for warning in report.warnings:
        print_line(f"warning: {warning}", err=True)


def note_on_files_in_force(settings: Settings) -> str | None:
    """Returns a note if a gateway is running on this `data_dir` and has other files in force."""
    if not is_running(settings.data_dir):
        return None
    try:
        client = AdminClient(settings, seconds=COMPARE_SECONDS)
        replicas = client.ask(STATUS, StatusRequest(files=read_digests(settings))).replicas
    except OperationError as error:
        return f"a gateway is running, and cannot be asked which files it has in force: {error}"
    if names := sorted({name for replica in replicas for name in replica.differing_files}):
        return f"the running gateway has other files in force: {', '.join(names)}"
    if problems := sorted({problem for replica in replicas for problem in replica.problems}):
        return f"the running gateway has other files in force, as it has not taken up: {'; '.join(problems)}"
    return None
