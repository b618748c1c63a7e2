"""The folder of policies: one decision for lists, calls, completions and subscriptions."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from gateway.base.files import Content, Unreadable
from gateway.base.principal import Principal
from gateway.config.issuers import may_share_user_ids
from gateway.config.reader import ConfigError
from gateway.config.settings import Settings
from gateway.policy.decision import DEFAULT_DENY, Decision
from gateway.policy.document import Document
from gateway.policy.endpoints import Endpoint
from gateway.policy.entries import Context, Entry
from gateway.policy.folder import is_policy_file, read_document, read_folder
from gateway.policy.lock import LOCK_NAME, PINNED_KINDS, Lock, fingerprint, parse_lock, read_kept_lock
from gateway.policy.names import NameTable
from gateway.policy.overrides import Overrides
from gateway.policy.resources import ResourceTable
from gateway.policy.review_approvals import require_known_checks
from gateway.policy.uris import read_uri
from gateway.protocol.messages import LIST_KINDS, Json, ListKind
from gateway.protocol.numbers import rounded

log = logging.getLogger(__name__)

_MISSING_LOCK = (
    "is missing, so the pins that were last in force still are. Restore the file, run `mcp-gateway pin` "
    "to write it anew, or run `mcp-gateway pin --remove` to stop pinning"
)


class Policy:
    """The policy of one backend, ready for look-ups."""

    def __init__(self, document: Document, context: Context, prefix: str) -> None:
        context.check_rules(document.arguments)
        context.check_defaults()
        self.document = document
        self.overrides = Overrides(document.overrides, prefix)
        self.names = {
            "tools": NameTable(document.tools, "tools", context),
            "prompts": NameTable(document.prompts, "prompts", context),
        }
        self.resources = ResourceTable(document.resources, context)
        self.has_flow_rules = any(
            entry.labels.is_risky for kind in LIST_KINDS for entry in self.entries(kind)
        )

    def entries(self, kind: ListKind) -> list[Entry]:
        return (self.resources if kind == "resources" else self.names[kind]).entries


class Policies:
    """The policies of all backends, and the pinned tool definitions."""

    def __init__(self, by_backend: dict[str, Policy], lock: Lock | None, strays: dict[Path, str]) -> None:
        self.by_backend = by_backend
        self.overrides = {
            name: each.overrides for name, each in by_backend.items() if each.document.overrides
        }
        """Only of the backends that have any."""
        self.has_flow_rules = any(policy.has_flow_rules for policy in by_backend.values())
        """Whether any call could be asked about. If none could, no marks are kept."""
        self.lock = lock if lock and lock.pinning else None
        """None while pinning is off."""
        self.last_lock = lock
        """The last lock file that could be read, even if it switches pinning off."""
        self.has_lock_file = False
        self.missing_lock: ConfigError | None = None
        """Says so if the lock file is gone, and its pins are in force from a copy."""
        self.strays = strays
        """Files for a backend that the config lacks, with that backend's name."""
        pins = self.lock.backends if self.lock else {}
        self._pinned = {
            (name, kind, fingerprint(definition))
            for name in pins
            for kind in PINNED_KINDS
            for definition in pins[name].definitions(kind)
        }

    @classmethod
    def load(cls, settings: Settings) -> "Policies":
        """Reads the folder for start-up or a command. Any bad file raises ConfigError."""
        policies, problems = cls.from_files(settings, read_folder(settings.policies))
        for problem in problems:
            if problem is not policies.missing_lock:
                raise problem
        return policies

    @classmethod
    def from_files(
        cls,
        settings: Settings,
        files: dict[Path, Content],
        earlier: "Policies | None" = None,
        last_lock: Lock | None = None,
    ) -> tuple["Policies", list[ConfigError]]:
        """Returns what can be put in force, and an error for each file that cannot.

        A bad file keeps the version that `earlier` has of it. If there is none, it allows nothing.
        """
        builder = _Builder(settings, earlier)
        listing = files.get(settings.policies)
        if isinstance(listing, Unreadable):
            message = f"cannot be read as a folder of policies: {listing.reason}"
            builder.keep_all(ConfigError(settings.policies, message))
            policies = cls(builder.by_backend, last_lock or (earlier.lock if earlier else None), {})
            policies.last_lock = last_lock
            return policies, builder.problems
        with _without_garbage_collection():
            builder.add_files(files)
        path, missing = settings.policies / LOCK_NAME, None
        try:
            if path in files:
                last_lock = parse_lock(files[path], path)
            elif (last_lock := last_lock or read_kept_lock(settings)) and last_lock.pinning:
                missing = ConfigError(path, _MISSING_LOCK)
                builder.problems.append(missing)
            lock = last_lock
        except ConfigError as error:
            builder.problems.append(error)
            # Someone means to pin, so no tool is served unless it is known to have been reviewed.
            lock = last_lock or Lock(version=2, backends={})
        policies = cls(builder.by_backend, lock, builder.strays)
        policies.last_lock, policies.missing_lock = last_lock, missing
        policies.has_lock_file = path in files
        return policies, builder.problems

    def decide(
        self, backend: str, kind: Literal["tools", "prompts"], name: str, caller: Principal
    ) -> Decision:
        policy = self.by_backend.get(backend)
        if policy is None:
            return DEFAULT_DENY
        entry = policy.names[kind].find(name)
        return entry.decide(caller) if entry else DEFAULT_DENY

    def decide_resource(
        self, uri: str, caller: Principal, endpoint: Endpoint | None = None
    ) -> tuple[str, dict[str, Decision]]:
        """Returns the URI to send, and the decision of each backend with the most specific match."""
        read = read_uri(uri)
        if read is None:
            return uri, {}
        found = ((name, policy.resources.match(read, caller)) for name, policy in self.by_backend.items())
        matches = {name: match for name, match in found if match}
        if endpoint:
            # A backend that is not served here does not compete for the URI, but its denial still holds.
            matches = {
                name: match
                for name, match in matches.items()
                if not match.decision.listed or endpoint.serves(name, "resources", uri)
            }
        best = max((match.specificity for match in matches.values()), default=None)
        decisions = {name: match.decision for name, match in matches.items() if match.specificity == best}
        if endpoint:
            decisions = {
                name: endpoint.narrowed(decision, caller, name, "resources", uri)
                for name, decision in decisions.items()
                if endpoint.serves(name, "resources", uri)
            }
        return read.sent, decisions

    def decide_template(self, backend: str, uri_template: str, caller: Principal) -> Decision:
        policy = self.by_backend.get(backend)
        return policy.resources.decide_template(uri_template, caller) if policy else DEFAULT_DENY

    def offers(self, backend: str, kind: ListKind, caller: Principal) -> bool:
        """Whether anything could be listed for this caller."""
        policy = self.by_backend.get(backend)
        return policy is not None and any(entry.decide(caller).listed for entry in policy.entries(kind))

    def must_be_pinned(self, backend: str, kind: ListKind) -> bool:
        return self.lock is not None and self.lock.covers(backend, kind)

    def pinned(self, backend: str, definition: Json, kind: ListKind = "tools") -> bool:
        """Whether a tool or prompt may be served: it matches a reviewed definition, or it need not."""
        if not self.must_be_pinned(backend, kind) or (backend, kind, fingerprint(definition)) in self._pinned:
            return True
        # The first release rounded a definition's numbers to floats before it recorded them.
        return (backend, kind, fingerprint(rounded(definition))) in self._pinned

    def pinned_definitions(self, backend: str, kind: ListKind) -> list[Json]:
        if self.lock is None or backend not in self.lock.backends:
            return []
        return self.lock.backends[backend].definitions(kind)

    def pinned_instructions(self, backend: str, text: str) -> bool:
        if self.lock is None or not text:
            return True
        return backend in self.lock.backends and text in self.lock.backends[backend].instructions


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Loading makes many objects and little garbage. Collections would take a third of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class _Builder:
    """Makes each backend's policy from its file, or else from the last good version of that file."""

    def __init__(self, settings: Settings, earlier: Policies | None) -> None:
        self.by_backend: dict[str, Policy] = {}
        self.strays: dict[Path, str] = {}
        self.problems: list[ConfigError] = []
        self._settings = settings
        self._is_reload = earlier is not None
        in_force = earlier.by_backend if earlier else {}
        self._last_good = {
            Path(policy.document.where.file).name: (name, policy.document)
            for name, policy in in_force.items()
        }

    def add_files(self, files: dict[Path, Content]) -> None:
        folder, found = self._settings.policies, []
        for path in sorted(path for path in files if path.parent == folder and is_policy_file(path.name)):
            with self._keeping_last_good(path):
                name, document = read_document(path, files[path], self._settings)
                if document is None:
                    self.strays[path] = name
                else:
                    found.append((path, name, document))
        # Of two files for one backend, the one that is in force stays so.
        in_force = {(file_name, name) for file_name, (name, _) in self._last_good.items()}
        found.sort(key=lambda each: (each[0].name, each[1]) not in in_force)
        for path, name, document in found:
            with self._keeping_last_good(path):
                self._add(name, document)
        # The order must not depend on what was in force, or `check` would not see what a gateway does.
        self.by_backend = dict(sorted(self.by_backend.items(), key=lambda each: each[1].document.where.file))

    @contextmanager
    def _keeping_last_good(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.problems.append(error)
            self._keep(path.name)
        except Exception as error:
            if not self._is_reload:
                raise
            log.exception("an unexpected error in reading %s", path)
            self.problems.append(ConfigError(path, f"cannot be loaded: {error!r}"))
            self._keep(path.name)

    def keep_all(self, problem: ConfigError) -> None:
        self.problems.append(problem)
        for file_name in self._last_good:
            self._keep(file_name)

    def _keep(self, file_name: str) -> None:
        if file_name in self._last_good and self._last_good[file_name][0] in self._settings.backends:
            # It is built anew, since a rule that suited a backend's old entry may not suit its new one.
            with suppress(ConfigError):
                self._add(*self._last_good[file_name])

    def _add(self, name: str, document: Document) -> None:
        if name in self.by_backend:
            other = self.by_backend[name].document.where.file
            raise ConfigError(
                Path(document.where.file),
                f"{other} is for {name!r} too; a backend has one policy, so merge the two files",
            )
        require_known_checks(document, self._settings)
        local = self._settings.backends[name].command is not None
        context = Context(
            document.arguments, local, may_share_user_ids(self._settings.issuers), document.defaults
        )
        self.by_backend[name] = Policy(document, context, self._settings.backends[name].prefix_as(name))
