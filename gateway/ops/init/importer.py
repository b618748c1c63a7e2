"""Turns the servers of a client's mcp.json into entries of `backends`, with their secrets taken out."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from gateway.config.reader import ConfigError
from gateway.config.urls import looks_like_sse
from gateway.ops.init.client_files import is_server
from gateway.ops.init.env_files import read_env_file
from gateway.ops.init.windows import without_windows_wrappers
from gateway.output.redaction.given_secrets import names_a_secret
from gateway.protocol.messages import Json, object_at

DEFAULT_START_SECONDS = 60

_REFERENCE = re.compile(r"(?<!\$)\$\{([^{}]*)\}")
_CALLER_PLACEHOLDER = re.compile(r"(?<!\$)\{(tenant|user|data)\}")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*)(:-.*)?", re.ASCII)
_SECRET_VALUE = re.compile(
    # A URL with a password, or with a user name that is more than a plain word; or a header's credential.
    r"://(?![a-z_-]+@)[^/\s]*@|(?i:bearer|basic) \S"
    # A long run of letters and digits that is not an image's digest, or a UUID.
    r"|(?<!sha256:)(?<![A-Za-z0-9])(?=[0-9]*[A-Za-z])(?=(?:[A-Za-z]*[0-9]){2})[A-Za-z0-9]{20,}"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
)
_USED_KEYS = (
    *("command", "args", "env", "envFile", "cwd", "url", "headers", "type", "disabled"),
    *("includeTools", "excludeTools", "startup_timeout_sec"),
)
_OPTIONS_BEFORE_A_PAIR = ("", "-e", "--env", "-H", "--header")


class Importer:
    """Converts servers one by one, and collects the secrets, variables and notes of them all."""

    def __init__(self, workspace: Path, config_folder: Path, *, typed_by_operator: bool = False) -> None:
        """On a command line that the operator typed, `{user}` and the like are meant for the gateway."""
        self._typed_by_operator = typed_by_operator
        self._workspace, self._config_folder = workspace, config_folder
        self._known = {
            "workspaceFolder": str(workspace),
            "workspaceRoot": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "extensionPath": str(workspace),
            "userHome": str(Path.home()),
            "pathSeparator": "/",
            "/": "/",
        }
        self.secrets: dict[str, str] = {}
        """The values that were taken out, by the variable that stands for each."""
        self.variables: dict[str, str] = {}
        """Every variable that the entries need, with where it is used."""
        self.notes: list[str] = []

    def backend(self, name: str, server: Any) -> Json:
        """Returns the entry for `backends`. Raises ValueError if the server cannot be used."""
        if not is_server(server) or not (server.get("command") or server.get("url")):
            raise ValueError("has neither `command` nor `url`")
        for key, kind in {"args": list, "env": dict, "headers": dict}.items():
            if server.get(key) and type(server[key]) is not kind:
                raise ValueError(f"`{key}` must be {'a list' if kind is list else 'an object'}")
        if left := [key for key, value in server.items() if key not in _USED_KEYS and value]:
            self.notes.append(f"{name}: left out {', '.join(left)}, which the gateway does not use.")
        entry = self._local(name, server) if server.get("command") else self._remote(name, server)
        entry["disabled"] = server.get("disabled") in (True, "true")
        start_seconds = float(_text(server.get("startup_timeout_sec") or 0))
        if start_seconds > DEFAULT_START_SECONDS:
            entry["start_timeout"] = f"{start_seconds:.0f}s"
        return {key: value for key, value in entry.items() if value}

    def _local(self, name: str, server: Json) -> Json:
        env = {key: _text(value) for key, value in object_at(server, "env").items() if value is not None}
        command, *args = self._command_line(name, server)
        args = [_leave_to_child(arg, env) for arg in args]
        # The option that each argument is the value of, if any.
        options = ["", *(arg if arg.startswith("-") and "=" not in arg else "" for arg in args)]
        entry_env = {key: self._value(name, key, value) for key, value in env.items()}
        if server.get("envFile"):
            entry_env = self._env_file(name, _text(server["envFile"]), skip=env) | entry_env
        return {
            "command": self._references(command, name),
            "args": [self._argument(name, option, arg) for option, arg in zip(options, args, strict=False)],
            "env": entry_env,
            "cwd": self._working_folder(name, server, [command, *args]),
        }

    def _command_line(self, name: str, server: Json) -> list[str]:
        command, args = _text(server["command"]).strip(), [_text(arg) for arg in server.get("args") or ()]
        is_whole_line = not args and len(command.split()) > 1 and not command.lower().endswith(".exe")
        if is_whole_line and not os.path.exists(self._references(command, name)):
            command, *args = shlex.split(command)
        words = without_windows_wrappers([command, *args])
        if words[0] != command:
            self.notes.append(f"{name}: runs {words[0]} directly, as {command} is for Windows.")
        return words

    def _working_folder(self, name: str, server: Json, words: list[str]) -> str | None:
        """Returns None if the config's own folder, which is the default, will do."""
        if server.get("cwd"):
            cwd = self._references(_text(server["cwd"]), name)
            return cwd if cwd.startswith(("$", "~")) else str(self._workspace / cwd)
        if self._workspace != self._config_folder and any(map(self._is_relative_path, words)):
            return str(self._workspace)
        return None

    def _is_relative_path(self, word: str) -> bool:
        if word in (".", "..") or word.startswith(("./", "../")):
            return True
        return bool(word) and not word.startswith("/") and os.path.exists(self._workspace / word)

    def _env_file(self, name: str, file: str, skip: Json) -> Json:
        """Such a file is kept out of version control, so none of its values is written down."""
        path = self._workspace / os.path.expanduser(os.path.expandvars(self._references(file, name)))
        try:
            values = {key: value for key, value in read_env_file(path).items() if key not in skip}
        except ConfigError as error:
            raise ValueError(f"its envFile {error}") from None
        return {
            key: self._take_out(_variable_name(key), value, f"{name}: {key} in {path}")
            for key, value in values.items()
        }

    def _remote(self, name: str, server: Json) -> Json:
        url = _text(server.get("url") or "")
        headers = {key: value for key, value in object_at(server, "headers").items() if value is not None}
        is_sse = server["type"] == "sse" if server.get("type") else looks_like_sse(url)
        return {
            "url": self._value(name, "url", url),
            "type": "sse" if is_sse else None,
            "headers": {key: self._value(name, key, _text(value)) for key, value in headers.items()},
        }

    def _argument(self, name: str, option: str, arg: str) -> str:
        """Converts one argument. In `--key=value`, `KEY=value` or `Key: value`, the key stays as it is."""
        pair = re.fullmatch(r"([\w-]+)(=|: ?)((?!//).*)", arg)
        if arg.startswith("-"):
            option = ""
        if pair and option in _OPTIONS_BEFORE_A_PAIR and not _SECRET_VALUE.search(pair[1]):
            return pair[1] + pair[2] + self._value(name, pair[1], pair[3])
        if option:
            return self._value(name, option, arg)
        scheme = re.match(r"[a-z][a-z+]*://", arg)
        what = f"the whole {scheme[0]} URL in its arguments" if scheme else "one of its arguments"
        return self._value(name, "arg", arg, what)

    def _value(self, name: str, key: str, text: str, what: str = "") -> str:
        """Converts one value. A secret is replaced by a variable. `what` describes a value with no name."""
        what = what or key
        if not _holds_secret(key, text):
            return self._references(text, name)
        if _REFERENCE.search(text):
            self.notes.append(
                f"{name}: {what} may hold a secret beside its variables; it is copied as it is."
            )
            return self._references(text, name)
        scheme = re.match(r"(?i)(bearer|basic|token) +", text)
        prefix = scheme[0] if scheme else ""
        variable = _variable_name(key if key.isupper() else f"{name}_{key}")
        return prefix + self._take_out(
            variable, text.removeprefix(prefix).replace("$${", "${"), f"{name}: {what}"
        )

    def _take_out(self, variable: str, value: str, origin: str) -> str:
        """Records a secret under a variable that has no other meaning, and returns a reference to it."""
        while not self._is_free_for(variable, value):
            variable += "_2"
        self.secrets[variable], self.variables[variable] = value, origin
        return f"${{{variable}}}"

    def _is_free_for(self, variable: str, value: str) -> bool:
        if variable in self.secrets:
            return self.secrets[variable] == value
        return variable not in self.variables and os.environ.get(variable, value) == value

    def _references(self, text: str, name: str) -> str:
        """Rewrites a client's `${...}` as the gateway's, and escapes what only the gateway would fill in."""

        def converted(found: re.Match[str]) -> str:
            reference = found[1]
            if reference in self._known:
                return self._known[reference]
            if reference.startswith("input:"):
                reference = _variable_name(reference.removeprefix("input:"))
            variable = _VARIABLE.fullmatch(reference)
            if not variable:
                self.notes.append(f"{name}: {found[0]} means nothing to the gateway, and is kept as text.")
                return "$" + found[0]
            if not variable[2]:
                self.variables.setdefault(variable[1], f"{name}: {found[0]}")
            return f"${{{variable[1]}{variable[2] or ''}}}"

        text = _REFERENCE.sub(converted, text)
        return text if self._typed_by_operator else _CALLER_PLACEHOLDER.sub(r"${text:\g<0>}", text)


def _holds_secret(key: str, text: str) -> bool:
    """Judges by the value's name and by its form."""
    literal = _REFERENCE.sub("", text)
    if re.fullmatch(r"(\w+ )?\$\$\{\w+\}", text):
        return False  # It is a variable that the server itself fills in.
    has_secret_name = names_a_secret(key) and literal == text and text.lower() not in ("", "true", "false")
    if text.startswith(("/", "./", "~/")):
        return has_secret_name and not os.path.exists(os.path.expanduser(text))
    inner_keys = re.findall(r"[?&;\"]([\w-]+)(?:=|\": ?\")[^&;\"]", literal)
    return has_secret_name or bool(_SECRET_VALUE.search(literal)) or any(map(names_a_secret, inner_keys))


def _leave_to_child(arg: str, env: dict[str, str]) -> str:
    """Escapes the variables that only the server's own `env` sets. mcp-remote and shells fill those in."""

    def escaped(found: re.Match[str]) -> str:
        name = found[1]
        is_own = name in env and name not in os.environ and name not in _REFERENCE.findall(env[name])
        return "$" + found[0] if is_own else found[0]

    return _REFERENCE.sub(escaped, arg)


def _text(value: Any) -> str:
    return value if type(value) is str else json.dumps(value)


def _variable_name(text: str) -> str:
    return re.sub(r"^(?=[0-9]|$)", "_", re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")).upper()
