"""The `mcp-gateway` command.

Each module named in `COMMANDS` is one subcommand: it parses its options, calls an operation from
`gateway.ops`, and prints the result. Where an operation needs backends or a store, the subcommand gets them
from `gateway.app`. The other modules hold the options, the wording and the printing that subcommands use.
"""

import importlib
from typing import Any

import click

from gateway import __version__
from gateway.cli.printing import command_error
from gateway.config.reader import ConfigError
from gateway.ops.errors import OperationError

COMMANDS = (
    *("serve", "dev", "token", "init", "add", "check", "explain", "diff", "pin", "revoke"),
    *("status", "ps", "stop", "disable", "enable", "audit", "access", "approvals", "marks", "console"),
)


class _Commands(click.Group):
    """Imports a subcommand only when it is run, so that none waits for another's libraries to load."""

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
        except OperationError as error:
            raise command_error(*error.lines) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """A security gateway for the Model Context Protocol.

    To try it, run `mcp-gateway dev`. To put your own servers behind it, run `mcp-gateway init mcp.json`.
    """
