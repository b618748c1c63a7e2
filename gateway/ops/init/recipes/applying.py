"""Adds what a recipe says to a backend's entry. Whatever the entry sets itself is kept."""

import copy
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from gateway.config.template import Template
from gateway.ops.init.recipes.library import (
    Browser,
    Database,
    Folders,
    OwnFile,
    RecipeMatch,
    Setting,
    find_recipe,
)
from gateway.protocol.messages import Json, object_at
from gateway.sandbox.packages.commands import option_values

_DIFFERS_BY_USER = re.compile(r"\{(user|data|claims)")
_GOOGLE_CHROME = "/opt/google/chrome/chrome"
_CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")


class _TextLoader(yaml.SafeLoader):
    """Reads each scalar as the text that it was typed as, so that `off` and `1.10` stay as they are."""


for _type in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_type}", lambda _, node: node.value)


class AppliedRecipe:
    """One backend's entry with its recipe applied."""

    def __init__(self, match: RecipeMatch, entry: Json, config_folder: Path) -> None:
        self.recipe = recipe = match.recipe
        self.entry = copy.deepcopy(entry)
        self.notes = [recipe.note] if recipe.note else []
        self.folders: list[str] = []
        """The folders that the server works in, as they are written in a policy."""
        self._new_folders: list[Path] = []
        self._original = entry
        self._config_folder = config_folder
        self._cwd = config_folder / os.path.expanduser(self._filled(entry.get("cwd", "")))
        self._server_args: list[str] = entry.get("args", [])[match.first_argument :]

        if recipe.file:
            self._place_file(recipe.file)
        if recipe.folders:
            self._find_folders(recipe.folders)
        if recipe.browser:
            self._find_browser(recipe.browser)
        for addition in recipe.add:
            if not self._has_any(addition.unless):
                self._add_arguments(*addition.args)
        if recipe.uvx_options and match.package and not match.package.values_of("--with", "-w"):
            self.entry["args"][len(match.package.options) : len(match.package.options)] = recipe.uvx_options
        for name, value in recipe.env.items():
            self.entry.setdefault("env", {}).setdefault(name, value)
        self._limit_network()
        if not recipe.keeps_state and not _DIFFERS_BY_USER.search(str(entry)):
            self.entry.setdefault("isolation", "tenant")

    @property
    def changes(self) -> Json:
        """The keys of the entry that the recipe has changed, with their new values."""
        return {key: value for key, value in self.entry.items() if self._original.get(key) != value}

    def make_folders(self) -> None:
        """Makes the folders that the recipe itself has chosen for the server. Raises OSError."""
        for folder in self._new_folders:
            folder.mkdir(exist_ok=True)

    def _place_file(self, file: OwnFile) -> None:
        given = self._value_of(file)
        if not given:
            self._set(file, f"{{data}}/{file.default}")
            self.notes.append(f"Each user gets their own {file.default}, in data_dir.")
            return
        if "{data}" in given:
            return
        path = self._absolute(self._filled(given))
        if path.startswith("$"):
            self.notes.append(f"Add the folder of {given} to `sandbox.write`.")
            return
        if file.has_one_writer and "{user}" not in path:
            self.entry.setdefault("isolation", "tenant" if "{tenant}" in path else "shared")
        if self._is_guarded(os.path.dirname(path)):
            if os.path.exists(path):
                self.notes.append(
                    f"{path} can only be read, because its folder holds files that the sandbox hides. "
                    "To write it, move it to a folder of its own, and add that folder to `sandbox.write`."
                )
                return
            self.notes.append(
                f"{path} does not exist, and cannot be made there. It gets a folder of its own."
            )
            path = str(self._config_folder / f"{self.recipe.name}-data" / os.path.basename(path))
            self._replace(file, given, path)
        elif not self._filled(given).startswith("/"):
            self._replace(file, given, path)  # The memory server would look beside its own code.
        self._allow("write", os.path.dirname(path))
        if "{" not in path:
            self.notes.append(f"All users share {path}.")

    def _is_guarded(self, folder: str) -> bool:
        """Whether a folder holds the config or the home.

        The sandbox hides such a folder's dot files, and lets a child create nothing directly in it.
        """
        path = Path(self._filled(folder)).resolve()
        return any(each.resolve().is_relative_to(path) for each in (self._config_folder, Path.home()))

    def _find_folders(self, folders: Folders) -> None:
        if folders.create:
            self._new_folders.append(self._config_folder / folders.create)
            self.folders = [str(self._config_folder / folders.create)]
            self._allow("read", folders.create)
            return
        if folders.options:
            given = [value] if (value := self._value_of(Setting(options=folders.options))) else []
        else:
            given = [arg for arg in self._server_args if not arg.startswith("-")]
        self.folders = [self._absolute(folder) for folder in given]
        if not given:
            how = f"after {folders.options[0]}" if folders.options else "to `args`"
            self.notes.append(f"It names no folder, so it allows nothing. Add one {how}.")
        for folder in self.folders:
            for name in folders.hidden:
                if self._is_guarded(folder) and os.path.exists(self._filled(f"{folder}/{name}")):
                    self._allow("write", f"{folder}/{name}")

    def _find_browser(self, browser: Browser) -> None:
        if self._value_of(browser) or self._has_any(browser.unless) or os.path.exists(_GOOGLE_CHROME):
            return
        path = next(filter(None, map(shutil.which, _CHROMIUM_NAMES)), None)
        if path:
            self._set(browser, path)
        else:
            self.notes.append(
                f"Install Google Chrome, or add {browser.options[0]} with the path of Chromium."
            )

    def _limit_network(self) -> None:
        recipe, network = self.recipe, self.recipe.network
        if recipe.service:
            network = tuple(self._addresses_of(recipe.service)) or None
        sandbox = self.entry.get("sandbox", {})
        if network is None or sandbox == "off" or self._has_any(recipe.network_unless):
            return
        sandbox.setdefault("network", list(network) if isinstance(network, tuple) else network)
        self.entry["sandbox"] = sandbox

    def _addresses_of(self, service: Database) -> list[str]:
        """Returns nothing if the address cannot be told. The default for `network` then holds."""
        values = map(self._filled, (*self._server_args, *self.entry.get("env", {}).values()))
        urls = [url for value in values for url in re.findall(r"[\w+]+://\S*", value)]
        if (
            not urls
            and service.host
            and service.port
            and "${" not in self._filled(" ".join(self._server_args))
        ):
            host, port = self._value_of(service.host) or "127.0.0.1", self._value_of(service.port)
            urls = [self._filled(f"{next(iter(service.ports))}://{host}:{port}")]
        addresses = [_address_in(url, service.ports) for url in urls]
        return list(dict.fromkeys(addresses)) if all(addresses) else []

    def _value_of(self, setting: Setting) -> str:
        """Returns what the entry gives for one of the server's settings, or ""."""
        values = option_values(self._server_args, *setting.options)
        return values[-1] if values else str(self.entry.get("env", {}).get(setting.variable, ""))

    def _has_any(self, names: tuple[str, ...]) -> bool:
        """Returns whether the entry has one of these options, whole arguments or variables."""
        given = {arg.partition("=")[0] for arg in self._server_args} | set(self._original.get("env", {}))
        return not given.union(self._server_args).isdisjoint(names)

    def _set(self, setting: Setting, value: str) -> None:
        if not setting.options:
            self.entry.setdefault("env", {})[setting.variable] = value
        else:
            self._add_arguments(setting.options[0], value)

    def _replace(self, setting: Setting, old: str, new: str) -> None:
        if option_values(self._server_args, *setting.options):
            self.entry["args"] = [
                arg.removesuffix(old) + new if old in (arg, arg.partition("=")[2]) else arg
                for arg in self.entry["args"]
            ]
        else:
            self.entry["env"][setting.variable] = new

    def _add_arguments(self, *args: str) -> None:
        self.entry.setdefault("args", []).extend(args)

    def _allow(self, access: str, path: str) -> None:
        sandbox = self.entry.setdefault("sandbox", {})
        if sandbox != "off":
            paths = sandbox.get(access, [])
            paths = [paths] if isinstance(paths, str) else paths
            sandbox[access] = paths if path in paths else [*paths, path]

    def _absolute(self, path: str) -> str:
        """Keeps the variables and claims in it."""
        if path.startswith(("${", "{data}")):
            return path
        return os.path.normpath(self._cwd / os.path.expanduser(path))

    def _filled(self, text: str) -> str:
        """Fills in the variables, if all are set and nothing depends on the caller."""
        with suppress(ValueError):
            template = Template.parse(text, self._config_folder)
            if not template.names:
                return template.render()
        return text


def _address_in(url: str, default_ports: dict[str, int]) -> str:
    """Returns `HOST:PORT`, or "" unless the URL plainly names one host."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or default_ports[parts.scheme]
    except (ValueError, KeyError):
        return ""
    if parts.scheme not in default_ports or not re.fullmatch(r"[\w.:-]+", host):
        return ""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def recipes_in_config(config: Path) -> dict[str, AppliedRecipe]:
    """Applies the recipes to the backends in a config that loads. The file is not changed."""
    backends = object_at(yaml.load(config.read_bytes(), _TextLoader), "backends")
    found = {}
    for name, entry in backends.items():
        given = {key: value for key, value in entry.items() if value}
        if isinstance(given.get("args"), str):
            given["args"] = [given["args"]]
        if applied := apply_recipe(given, config.absolute().parent):
            found[name] = applied
    return found


def apply_recipe(entry: Json, config_folder: Path) -> AppliedRecipe | None:
    """Returns None if there is no recipe for the entry's command."""
    match = find_recipe(entry.get("command", ""), entry.get("args", []))
    return AppliedRecipe(match, entry, config_folder) if match else None
