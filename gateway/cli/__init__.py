"""The `mcp-gateway` command. Each module of this package that is named below is one subcommand."""

import importlib
from typing import Any

import click

from gateway import __version__
from gateway.config.reader import ConfigError

COMMANDS = ("serve", "dev", "token", "init", "check", "explain", "pin", "revoke")


class _Commands(click.Group):
    """Imports a subcommand only when it is run, so that none pays for another's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"gateway.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """A security gateway for the Model Context Protocol."""
