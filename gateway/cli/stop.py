"""`mcp-gateway stop`."""

from pathlib import Path

import click

from gateway.cli.printing import counted, print_json, print_line
from gateway.cli.running import ask, gateway_options, print_warnings
from gateway.config.units import Address
from gateway.ops.api.operations import STOP
from gateway.ops.reports import InstancesRequest


@click.command()
@gateway_options
@click.option("--backend", metavar="NAME", required=True, help="The backend whose instances are stopped.")
@click.option("--tenant", metavar="NAME", help="Stop only this tenant's instances.")
@click.option("--user", metavar="ID|NAME", help="Stop only this user's instances.")
def command(config: Path, admin: Address | None, as_json: bool, **chosen: str | None) -> None:
    """End instances of a backend, and their running calls. The next call starts a new one."""
    stopped = ask(config, admin, STOP, InstancesRequest(**chosen))
    if as_json:
        print_json(stopped)
    else:
        whose = "" if stopped.user is None else f" for the user {stopped.user}"
        print_line(f"Stopped {counted(len(stopped.instances), 'instance')} of {chosen['backend']}{whose}.")
        print_warnings(stopped)
    raise SystemExit(1 if stopped.warnings else 0)
