"""Options that several commands take."""

from pathlib import Path

import click

config_option = click.option(
    "-c",
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    default="gateway.yaml",
    show_default=True,
    help="The config file.",
)
