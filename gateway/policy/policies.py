"""The folder of policies: one decision for lists, calls, completions and subscriptions."""

import os
import re
from pathlib import Path
from typing import Literal

from yaml import Node, ScalarNode

from gateway.base.principal import Principal
from gateway.config.reader import ConfigError, keys_of, read_file
from gateway.config.settings import Settings
from gateway.policy.decision import DEFAULT_DENY, Decision
from gateway.policy.document import Document, Kind
from gateway.policy.entries import Context, Entry
from gateway.policy.lock import LOCK_NAME, Lock, fingerprint, read_lock
from gateway.policy.names import NameTable
from gateway.policy.resources import ResourceTable
from gateway.policy.uris import read_uri
from gateway.protocol.messages import Json


class Policy:
    """One backend's."""

    def __init__(self, document: Document, context: Context) -> None:
        context.check_rules(document.arguments)
        self.document = document
        self.names = {
            "tools": NameTable(document.tools, "tools", context),
            "prompts": NameTable(document.prompts, "prompts", context),
        }
        self.resources = ResourceTable(document.resources, context)

    def entries(self, kind: Kind) -> list[Entry]:
        return (self.resources if kind == "resources" else self.names[kind]).entries


class Policies:
    def __init__(self, by_backend: dict[str, Policy], lock: Lock | None, strays: dict[Path, str]) -> None:
        self.by_backend = by_backend
        self.lock = lock
        self.strays = strays
        """Files for a backend that the config lacks, with that backend's name."""
        pins = lock.backends if lock else {}
        self._pinned = {(name, fingerprint(tool)) for name in pins for tool in pins[name].tools}

    @classmethod
    def load(cls, settings: Settings) -> "Policies":
        folder = settings.policies
        # Kubernetes swaps this link to update a mounted folder: following it once gives one version.
        if os.path.isdir(folder / "..data"):
            folder = (folder / "..data").resolve()
        by_backend: dict[str, Policy] = {}
        strays: dict[Path, str] = {}
        for path in _policy_files(folder):
            try:
                document = read_file(path, Document)
            except ConfigError:
                # A disabled backend's file may well use variables that are not set.
                name = _backend_named_in(path)
                if name is None or name in settings.backends:
                    raise
            else:
                name = document.backend or path.stem
            if name not in settings.backends:
                strays[path] = name
            elif name in by_backend:
                raise ConfigError(path, f"{by_backend[name].document.where.file} is for {name!r} too")
            else:
                local = settings.backends[name].command is not None
                context = Context(document.arguments, local, len(settings.issuers) > 1)
                by_backend[name] = Policy(document, context)
        lock = read_lock(folder / LOCK_NAME)
        if folder != settings.policies and not folder.exists():
            return cls.load(settings)
        return cls(by_backend, lock, strays)

    def decide(
        self, backend: str, kind: Literal["tools", "prompts"], name: str, caller: Principal
    ) -> Decision:
        policy = self.by_backend.get(backend)
        entry = policy and policy.names[kind].find(name)
        return entry.decide(caller) if entry else DEFAULT_DENY

    def decide_resource(self, uri: str, caller: Principal) -> tuple[str, dict[str, Decision]]:
        """The URI to send on, and the decision of each backend that has the most specific pattern for it."""
        read = read_uri(uri)
        if read is None:
            return uri, {}
        found = ((name, policy.resources.match(read, caller)) for name, policy in self.by_backend.items())
        matches = {name: match for name, match in found if match}
        best = max((match.specificity for match in matches.values()), default=None)
        return read.sent, {
            name: match.decision for name, match in matches.items() if match.specificity == best
        }

    def decide_template(self, backend: str, uri_template: str, caller: Principal) -> Decision:
        policy = self.by_backend.get(backend)
        return policy.resources.decide_template(uri_template, caller) if policy else DEFAULT_DENY

    def offers(self, backend: str, kind: Kind, caller: Principal) -> bool:
        """Whether anything could be listed for this caller."""
        policy = self.by_backend.get(backend)
        return policy is not None and any(entry.decide(caller).listed for entry in policy.entries(kind))

    def pinned(self, backend: str, tool: Json) -> bool:
        return self.lock is None or (backend, fingerprint(tool)) in self._pinned

    def pinned_tools(self, backend: str) -> list[Json]:
        return self.lock.backends[backend].tools if self.lock and backend in self.lock.backends else []

    def pinned_instructions(self, backend: str, text: str) -> bool:
        if self.lock is None or not text:
            return True
        return backend in self.lock.backends and text in self.lock.backends[backend].instructions


def _policy_files(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(folder, f"cannot be read as a folder of policies: {error.strerror}") from None
    return [path for path in paths if path.suffix.lower() in (".yaml", ".yml") and path.name[0] not in ".#~"]


def _backend_named_in(path: Path) -> str | None:
    """None if that is in doubt, as when `backend` itself may be misspelt."""
    keys = read_file(path, dict[str, Node])
    if isinstance(named := keys.get("backend"), ScalarNode):
        return str(named.value) if re.fullmatch(r"[^$]+", named.value) else None
    known = keys_of(Document).keys() - {"backend"}
    return path.stem if all(key in known or key.startswith("x-") for key in keys) else None
