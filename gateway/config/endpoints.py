"""The `endpoints` section: further URLs, each of which serves a part of what the gateway offers."""

import re
from collections.abc import Collection

from gateway.config.conditions import Conditions
from gateway.config.reader import ExactName, KeyProblem, Where

RESERVED_NAMES = ("accounts", "approvals", "console", "me", "oauth")
"""The gateway's own pages are under these."""
SELECTORS = ("backends", "tools", "prompts", "resources")
MAX_INSTRUCTIONS = 8192
MAX_PATTERN_LENGTH = 1024

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


class EndpointSettings(Conditions, frozen=True, kw_only=True):
    """One entry of `endpoints`. It serves all that any of its four lists names, or with none, everything."""

    where: Where = Where()
    backends: tuple[ExactName, ...] = ()
    """Serves everything of these backends."""
    tools: tuple[ExactName, ...] = ()
    """Serves these tools, by the names that clients see. * matches any text."""
    prompts: tuple[ExactName, ...] = ()
    """Serves these prompts, by the names that clients see. * matches any text."""
    resources: tuple[ExactName, ...] = ()
    """Serves these URIs. * matches any text."""
    instructions: str = ""
    """Text for the model, which is put ahead of the backends' own instructions."""
    search: bool = False
    """Lists three tools that find and call the others, in place of all of them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in SELECTORS:
            if key in self.written and not getattr(self, key):
                raise KeyProblem(key, "is empty, so it serves nothing; name something, or leave it out")
            if any(len(name) > MAX_PATTERN_LENGTH for name in getattr(self, key)):
                raise KeyProblem(key, f"a name or pattern may have up to {MAX_PATTERN_LENGTH} characters")
        if len(self.instructions) > MAX_INSTRUCTIONS:
            raise KeyProblem("instructions", f"may have up to {MAX_INSTRUCTIONS} characters")

    @property
    def serves_everything(self) -> bool:
        return not any(getattr(self, key) for key in SELECTORS)


def check_endpoint_name(name: str, backends: Collection[str]) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is part of a URL, so it may have up to 64 letters, digits, ., _ and -")
    if name in RESERVED_NAMES:
        raise ValueError(f"the gateway uses the name {name!r} itself; choose another")
    if name in backends:
        raise ValueError(f"{name!r} is the name of a backend too, and both cannot have that URL; rename one")


def has_own_url(backend: str) -> bool:
    """Whether a backend can be served alone under its name. If not, it is still served with the others."""
    return backend not in RESERVED_NAMES and not re.search(r"^\.|[/\\?#%]", backend)
