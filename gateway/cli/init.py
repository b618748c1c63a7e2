"""`mcp-gateway init`."""

import asyncio
import os
from pathlib import Path

import click

from gateway.cli.live import ask_backends
from gateway.cli.options import config_option
from gateway.cli.printing import print_line
from gateway.config.settings import Settings
from gateway.ops.init.asking import ask_new_backends, ask_with_either_transport
from gateway.ops.init.config_file import import_config, is_unfinished, mark_finished
from gateway.ops.init.policy_files import KeptPolicy, WrittenPolicy, write_policies
from gateway.ops.init.recipes.applying import AppliedRecipe, recipes_in_config
from gateway.ops.init.sources import find_client_file, read_source
from gateway.ops.init.starter import one_line
from gateway.ops.inventory import Inventories
from gateway.ops.loading import load_without_secrets


@click.command()
@config_option
@click.option("--name", metavar="NAME", help="The backend's name, for a command or a URL.")
@click.option("--no-recipes", is_flag=True, help="Treat well-known servers like any other.")
@click.argument("source", nargs=-1, metavar="[FILE | URL | -- COMMAND...]")
def command(config: Path, name: str | None, no_recipes: bool, source: tuple[str, ...]) -> None:
    """Write a config and starter policies from live backends. No finished file is overwritten.

    FILE is where an MCP client keeps its servers, such as mcp.json.

    With a config in place and no source, it writes a policy for each backend that has none.
    """
    try:
        if source or not os.path.lexists(config):
            complete = _set_up(config, source, name, use_recipes=not no_recipes)
        else:
            complete = _add_policies(config, use_recipes=not no_recipes)
    except OSError as error:
        raise click.ClickException(f"{error.filename}: {error.strerror}") from None
    raise SystemExit(0 if complete else 1)


def _set_up(config: Path, source: tuple[str, ...], name: str | None, *, use_recipes: bool) -> bool:
    """Writes the config and the policies, and returns whether every backend got a policy."""
    if not source:
        client_file = find_client_file()
        if client_file is None:
            raise click.UsageError("There is no mcp.json here. Name one, or a URL, or a command after --.")
        source = (client_file,)
    written = import_config(config, read_source(source, name), use_recipes=use_recipes)
    written.write()
    click.echo(f"Wrote {config}.")
    for backend, applied in written.recipes.items():
        _print_recipe(backend, applied, "It sets")
    complete = _write_policies(config, ask_with_either_transport(written, _ask), written.recipes)
    for note in written.notes:
        print_line(note)
    if written.variables:
        click.echo("Secrets are not written down. Set these variables wherever the gateway runs:")
    for variable, origin in written.variables.items():
        print_line(f"  {variable}  ({origin})")
    if not complete:
        return False
    option = "" if config == Path("gateway.yaml") else f" -c {config}"
    click.echo("Review the policies, then run:")
    click.echo(f"  mcp-gateway check{option}")
    click.echo(f"  mcp-gateway token{option} --tenant default --user me")
    click.echo(f"  mcp-gateway serve{option}")
    return True


def _add_policies(config: Path, *, use_recipes: bool) -> bool:
    """Writes the policies that an existing config lacks, and returns whether it has them all now."""
    inventories = ask_new_backends(config, _ask)
    recipes = recipes_in_config(config) if use_recipes else {}
    for backend, applied in recipes.items():
        if backend in inventories:
            applied.make_folders()
            _print_recipe(backend, applied, f"Add this to its entry in {config}")
    return _write_policies(config, inventories, recipes)


def _print_recipe(backend: str, applied: AppliedRecipe, before_changes: str) -> None:
    recipe = applied.recipe
    caveat = "" if recipe.was_run else ", which has not been tried against the real service"
    print_line(f"{backend}: using the recipe for {recipe.name}{caveat}.")
    if applied.changes:
        print_line(f"  {before_changes}: {one_line(applied.changes)[1:-1]}")
    for note in applied.notes:
        print_line(f"  {note}")


def _ask(settings: Settings) -> Inventories:
    return asyncio.run(ask_backends(settings))


def _write_policies(config: Path, inventories: Inventories, recipes: dict[str, AppliedRecipe]) -> bool:
    """Writes the missing policies, and returns whether every backend has one now."""
    settings, policies, _ = load_without_secrets(config)
    complete = True
    for result in write_policies(settings, policies, inventories, recipes):
        if isinstance(result, KeptPolicy):
            print_line(f"{result.backend}: kept {os.path.relpath(result.path)}.")
        elif isinstance(result, WrittenPolicy):
            allowing = f"allowing {result.allowed_tools} of {result.tools} tools"
            print_line(f"{result.backend}: wrote {os.path.relpath(result.path)}, {allowing}.")
        else:
            complete = False
            advice = " Write its policy by hand." if result.needs_user else ""
            cause = result.cause.removesuffix(".")
            print_line(f"{result.backend}: cannot be asked, so it allows nothing: {cause}.{advice}")
    if complete:
        mark_finished(config)
    elif is_unfinished(config):
        click.echo(f"Fix that and run `init` as before, or edit {config} and run `init` alone.")
    else:
        click.echo("Fix that and run `init` alone.")
    return complete
