"""`tools.lock`: the tools, prompts, skills and instructions that an operator has reviewed.

Losing the file must not switch pinning off, so a gateway keeps a copy of the last one that it had in
force. Pinning is switched off by a file that says so. Unlike a deletion, that is plainly on purpose, and
it reaches every gateway by the way that policies do.
"""

import functools
from pathlib import Path
from typing import Literal

import msgspec

from gateway.base.files import LAST_GOOD, Content, Unreadable, read_content, write_private
from gateway.config.reader import ConfigError
from gateway.config.settings import Settings
from gateway.protocol.messages import Json, ListKind, canonical, object_at, without
from gateway.protocol.numbers import decode_json
from gateway.protocol.skills import files_of

LOCK_NAME = "tools.lock"
PINNED_KINDS: tuple[ListKind, ...] = ("tools", "prompts")


class Pins(msgspec.Struct, forbid_unknown_fields=True):
    """The reviewed definitions of one backend. There may be several versions, as tenants may see different
    ones.
    """

    instructions: list[str] = []
    tools: list[Json] = []
    prompts: list[Json] | msgspec.UnsetType = msgspec.UNSET
    """Absent if the backend was last pinned in version 1, which left prompts and skills unpinned."""
    skills: list[Json] | msgspec.UnsetType = msgspec.UNSET
    """Each is as `skill_pin` returns it. Absent if the backend has none."""

    def definitions(self, kind: ListKind | Literal["skills"]) -> list[Json]:
        if kind == "skills":
            return self.skills or []
        if kind == "prompts" and self.prompts is not msgspec.UNSET:
            return self.prompts
        return self.tools if kind == "tools" else []


class Lock(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    """The content of `tools.lock`."""

    version: Literal[1, 2]
    backends: dict[str, Pins]
    pinning: bool = True
    """False in the file that `pin --remove` writes."""

    def covers(self, backend: str, kind: ListKind) -> bool:
        """Whether this backend's definitions of this kind are served only if they are pinned."""
        if kind != "prompts":
            return kind == "tools"
        if backend in self.backends:
            return self.backends[backend].prompts is not msgspec.UNSET
        return self.version > 1

    def allows_skill(self, backend: str, entry: Json) -> bool:
        """Skills came to be pinned together with prompts."""
        reviewed = self._skills_by_file.get((backend, entry["uri"]), [])
        return not self.covers(backend, "prompts") or canonical(skill_pin(entry)) in map(canonical, reviewed)

    def digests_of(self, backend: str, uri: str) -> frozenset[str]:
        """The reviewed versions of a skill's file. Empty for any other resource."""
        skills = self._skills_by_file.get((backend, uri), [])
        return frozenset(object_at(skill, "files").get(uri, "") for skill in skills) - {""}

    @functools.cached_property
    def _skills_by_file(self) -> dict[tuple[str, str], list[Json]]:
        found: dict[tuple[str, str], list[Json]] = {}
        for backend, pins in self.backends.items():
            for skill in pins.definitions("skills"):
                for uri in {str(skill.get("name")), *object_at(skill, "files")}:
                    found.setdefault((backend, uri), []).append(skill)
        return found

    def encoded(self) -> bytes:
        return msgspec.json.format(canonical(self), indent=2) + b"\n"


def pinned_part(tool: Json) -> Json:
    """Returns a definition without `_meta`, which the model does not read and which changes often."""
    return without(tool, "_meta")


def skill_pin(entry: Json) -> Json:
    """Returns what is recorded of a skill. It is named by its URI, as two skills may have one `name`."""
    files = {file["uri"]: file["digest"] for file in files_of(entry)}
    return {"name": entry["uri"], "frontmatter": entry["frontmatter"], "files": files}


def fingerprint(tool: Json) -> bytes:
    return canonical(pinned_part(tool))


def parse_lock(content: Content, path: Path) -> Lock:
    try:
        if isinstance(content, Unreadable):
            raise ValueError(content.reason)
        return msgspec.convert(decode_json(content.decode("utf-8-sig").encode()), Lock)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            path,
            f"is not a lock file that this version can read: {error}. Restore it from version control, or "
            "upgrade the gateway",
        ) from None


def read_lock(path: Path) -> Lock | None:
    content = read_content(path)
    return None if content is None else parse_lock(content, path)


def kept_lock_path(settings: Settings) -> Path:
    return settings.data_dir / LAST_GOOD / LOCK_NAME


def read_kept_lock(settings: Settings) -> Lock | None:
    """Returns the lock that a gateway with this `data_dir` last had in force."""
    path = kept_lock_path(settings)
    try:
        path.parent.stat()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # `check` may run where there is no data folder, or as a user who cannot enter it. `serve` cannot.
        return None
    except OSError as error:
        raise ConfigError(path, f"cannot be read: {error.strerror}") from None
    return read_lock(path)


def keep_lock(settings: Settings, lock: Lock) -> None:
    """Saves a copy of the lock in the data folder. It stays in force if the original is lost."""
    path, content = kept_lock_path(settings), lock.encoded()
    try:
        if read_content(path) != content:
            write_private(path, content)
    except OSError as error:
        raise ConfigError(path, f"cannot be written: {error.strerror}") from None
