"""Writes `gateway.yaml`.

Until every backend has a policy, the file starts with a line that marks it as unfinished and holds a digest
of the rest. A later run may replace such a file, provided that nobody has edited it. No other is replaced.
"""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gateway.config.reader import ConfigError
from gateway.ops.errors import OperationError
from gateway.ops.init.importer import Importer
from gateway.ops.init.recipes.applying import AppliedRecipe, apply_recipe
from gateway.ops.init.sources import ServerSource
from gateway.ops.init.starter import config_text
from gateway.ops.init.tool_filters import ToolFilter, filter_of
from gateway.ops.loading import load_settings_without_secrets, load_without_secrets
from gateway.protocol.messages import Json


@dataclass
class NewConfig:
    """A config that has been made from a source, and what an operator should know about it."""

    path: Path
    backends: Json
    filters: dict[str, ToolFilter]
    recipes: dict[str, AppliedRecipe]
    """Those that have been applied to `backends`."""
    notes: list[str]
    variables: dict[str, str]
    """Every environment variable that it needs, with where it is used."""

    def write(self) -> None:
        """Writes the file, marked as unfinished. Raises OperationError if it would not load."""
        text = config_text(self.backends, self.filters)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        _check_loads(text, self.path.parent)
        mode = "w" if _unfinished_text(self.path) else "x"
        with self.path.open(mode, encoding="utf-8") as file:
            file.write(_mark_for(text) + text)
        for applied in self.recipes.values():
            applied.make_folders()

    def switch_transport(self, name: str) -> None:
        """Changes a backend from Streamable HTTP to HTTP+SSE, or back."""
        if not self.backends[name].pop("type", None):
            self.backends[name]["type"] = "sse"


def import_config(path: Path, source: ServerSource, *, use_recipes: bool = True) -> NewConfig:
    """Makes a config in which environment variables stand for the servers' secrets.

    It also sets those variables in this process, so that the backends can be started straight away.
    """
    _refuse_to_replace(path, source)
    return convert_servers(path, source, use_recipes=use_recipes)


def convert_servers(path: Path, source: ServerSource, *, use_recipes: bool) -> NewConfig:
    """Does the work of `import_config`, whether or not there is a file at the path."""
    importer = Importer(source.workspace, path.absolute().parent, typed_by_operator=source.typed_by_operator)
    backends, filters = {}, {}
    for name, server in source.servers.items():
        try:
            backends[name] = importer.backend(name, server)
            if (offered := filter_of(server)) != ToolFilter():
                filters[name] = offered
        except ValueError as problem:
            raise OperationError(f"the server {name!r}: {problem}") from None
    os.environ.update(importer.secrets)
    recipes = {}
    for name, entry in backends.items():
        if use_recipes and (applied := apply_recipe(entry, path.absolute().parent)):
            recipes[name], backends[name] = applied, applied.entry
    return NewConfig(
        path, backends, filters, recipes, list(dict.fromkeys(importer.notes)), importer.variables
    )


def mark_finished(path: Path) -> None:
    """Removes the mark of an unfinished config, so that no later run replaces it."""
    if text := _unfinished_text(path):
        path.write_text(text, encoding="utf-8")


def is_unfinished(path: Path) -> bool:
    """Returns whether a run of `init` with a source may replace the file."""
    return bool(_unfinished_text(path))


def _refuse_to_replace(path: Path, source: ServerSource) -> None:
    if not os.path.lexists(path):
        return
    if is_unfinished(path):
        _, policies, _ = load_without_secrets(path)
        # A backend that works must not be lost.
        if policies.by_backend.keys() <= source.servers.keys():
            return
    raise OperationError(f"{path} exists. Add the backend to it, then run `init` alone.")


def _mark_for(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"# Unfinished: `init` may write this file again, unless you edit it. ({digest})\n"


def _unfinished_text(path: Path) -> str:
    """Returns the text after the mark, or "" if the file is missing, finished or edited."""
    if not os.path.isfile(path):
        return ""
    mark, _, text = path.read_text(encoding="utf-8", errors="replace").partition("\n")
    return text if f"{mark}\n" == _mark_for(text) else ""


def _check_loads(text: str, folder: Path) -> None:
    """Raises OperationError unless the text would load as a config in this folder."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, prefix=".draft-") as draft:
        draft.write(text)
        draft.flush()
        try:
            load_settings_without_secrets(Path(draft.name))
        except ConfigError as error:
            _draft_name, _, problem = str(error).partition(": ")
            raise OperationError(problem) from None
