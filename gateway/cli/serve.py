"""`mcp-gateway serve`."""

from pathlib import Path

import click

from gateway.cli.options import config_option
from gateway.config.settings import load_settings
from gateway.front.server import run


@click.command("serve")
@config_option
def command(config: Path) -> None:
    """Run the gateway."""
    run(load_settings(config))
