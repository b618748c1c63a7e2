"""`mcp-gateway check`."""

import asyncio
from pathlib import Path

import click

from gateway.cli.live import ask_backends, user_option
from gateway.cli.options import config_option
from gateway.cli.printing import print_line
from gateway.cli.running import note_on_files_in_force
from gateway.config.issuers import Name
from gateway.config.settings import load_settings
from gateway.ops.check import check_config, check_issuers
from gateway.ops.check_startup import check_certificate, check_redis
from gateway.ops.loading import load_without_secrets
from gateway.policy.policies import Policies


@click.command()
@config_option
@click.option("--live", is_flag=True, help="Also ask the backends, the issuers and Redis.")
@click.option("--tenant", type=Name.parse, metavar="NAME", help="The tenant to ask the backends as.")
@user_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def command(config: Path, live: bool, tenant: str | None, user: str, strict: bool) -> None:
    """Validate the config and policies, and run their tests.

    Exits with 1 if there is an error.
    """
    if live:
        from gateway.ops.check_login import check_logins  # Its libraries are slow to import.

        settings = load_settings(config)
        policies = Policies.load(settings)
        inventories = asyncio.run(ask_backends(settings, tenant, user))
        findings = asyncio.run(check_issuers(settings)) + asyncio.run(check_logins(settings))
        findings += asyncio.run(check_redis(settings))
        findings += check_certificate(settings)
        report = check_config(settings, policies, inventories, findings)
    else:
        settings, policies, stand_ins = load_without_secrets(config)
        with stand_ins:
            report = check_config(settings, policies, inventories={}, live_findings=[])
        if names := stand_ins.names():
            print_line(f"note: not set here, and needed by `serve`: {', '.join(names)}")
    if note := note_on_files_in_force(settings):
        print_line(f"note: {note}")
    for level, where, text in report.findings:
        print_line(f"{where}: {level}: {text}".removeprefix(f"{Path.cwd()}/"))
    for backend, names in report.secret_names.items():
        print_line(f"backend {backend}: note: redacted from its output as secrets: {', '.join(names)}")
    for each in report.flows.exposures:
        print_line(
            f"{each.who}: note: an injected model could try to leak data, which flow rules cover. It has "
            f"tools that are untrusted ({each.untrusted}), private ({each.private}) "
            f"and outbound ({each.outbound})"
        )
    for backend, names in report.flows.unlabelled.items():
        listed = ", ".join(names)
        print_line(f"backend {backend}: note: tools with no flow label, which count as private: {listed}")
    for endpoint, tools in report.reachable_elsewhere.items():
        print_line(
            f"endpoint {endpoint}: note: callers whom it does not admit can reach these at other URLs, "
            f"unless you narrow their policies: {', '.join(tools)}"
        )
    if len(report.resources) > 1:
        print_line(
            f"note: the provider must know each of these that clients use: {', '.join(report.resources)}"
        )
    counts = {
        "backend": report.backends,
        "test": report.tests,
        "error": report.errors,
        "warning": report.warnings,
    }
    summary = ", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
    failed = report.errors > 0 or (strict and report.warnings > 0)
    click.echo(f"{'Failed' if failed else 'OK'}: {summary}.")
    raise SystemExit(1 if failed else 0)
