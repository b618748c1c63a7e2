"""`mcp-gateway serve`."""

from pathlib import Path

import click

from gateway.cli.options import config_option
from gateway.config.settings import load_settings


@click.command("serve")
@config_option
def command(config: Path) -> None:
    """Run the gateway.

    It takes up changes to the policies and to most of the config by itself. On SIGTERM or Ctrl+C, it lets
    running calls finish and then stops.
    """
    from gateway.app.serve import run  # Here, or `--help` would wait for the whole server to load.

    run(load_settings(config))
