"""`mcp-gateway ps`."""

from pathlib import Path

import click

from gateway.cli.printing import as_duration, print_json, print_table
from gateway.cli.running import ask, gateway_options, print_warnings
from gateway.config.units import Address
from gateway.ops.api.operations import PS
from gateway.ops.reports import InstanceRow, InstancesRequest


@click.command()
@gateway_options
@click.option("--backend", metavar="NAME", help="List only this backend's instances.")
@click.option("--tenant", metavar="NAME", help="List only this tenant's instances.")
@click.option("--user", metavar="ID|NAME", help="List only this user's instances.")
def command(config: Path, admin: Address | None, as_json: bool, **chosen: str | None) -> None:
    """List the backends' running instances, and whose they are.

    An instance is a child process, or a session with an HTTP server.
    """
    running = ask(config, admin, PS, InstancesRequest(**chosen))
    if as_json:
        print_json(running)
        return
    header = ("BACKEND", "TENANT", "USER", "NAME", "REPLICA", "PID", "MEMORY", "AGE", "IDLE", "STATE")
    print_table(header, map(_cells, running.instances))
    print_warnings(running)


def _cells(row: InstanceRow) -> tuple[object, ...]:
    memory = None if row.memory is None else f"{row.memory / 2**20:.0f}MiB"
    times = (as_duration(row.age), as_duration(row.idle))
    return row.backend, row.tenant, row.user, row.name, row.replica, row.pid, memory, *times, row.state
