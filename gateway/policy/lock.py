"""`tools.lock`: the tool definitions and instructions that an operator has reviewed."""

from pathlib import Path
from typing import Literal

import msgspec

from gateway.config.reader import ConfigError
from gateway.protocol.messages import Json, canonical, without

LOCK_NAME = "tools.lock"


class Pins(msgspec.Struct, forbid_unknown_fields=True):
    """One backend's. They are lists because tenants may be told different things."""

    instructions: list[str] = []
    tools: list[Json] = []


class Lock(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    backends: dict[str, Pins]

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self, order="deterministic"), indent=2) + b"\n"


def pinned_part(tool: Json) -> Json:
    """All but `_meta`, which is not meant for the model and often holds a build's version."""
    return without(tool, "_meta")


def fingerprint(tool: Json) -> bytes:
    return canonical(pinned_part(tool))


def read_lock(path: Path) -> Lock | None:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Lock)
    except (OSError, ValueError, RecursionError) as error:
        # A link to nowhere must not switch pinning off.
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return None
        raise ConfigError(path, f"is not a lock file that this version can read: {error}") from None
