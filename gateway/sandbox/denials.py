"""What the sandbox has refused to children, and the config that would allow it.

Each refusal is logged once. `DENIALS.all()` returns them for commands and pages.
"""

import json
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

log = logging.getLogger(__name__)

MAX_PER_BACKEND = 200
MAX_TARGET = 500
FORGET_SECONDS = 3600
"""When a backend's list is full, a refusal that has not recurred for this long makes room."""

_ACTIONS = {
    "connect": "connect to",
    "listen": "listen on",
    "resolve": "look up",
    "read": "read",
    "write": "write",
}


class Denial(NamedTuple):
    """One thing that a child was not allowed to do."""

    kind: str
    """`connect`, `listen`, `resolve`, `read` or `write`."""
    target: str
    """A host and port, a name or a path. The child chose it, so it is untrusted text."""
    key: str
    """The key of `sandbox` that could allow it: `network`, `read` or `write`. Empty if none can."""
    value: str
    """The item to add to that key."""
    advice: str
    """The same as a sentence, or the reason why nothing can allow it."""

    @classmethod
    def final(cls, kind: str, target: str, reason: str) -> "Denial":
        """A refusal that no setting lifts."""
        return cls(kind, target, "", "", f"{reason}, so no setting allows it")

    @property
    def action(self) -> str:
        """Such as `write "/srv/a"`. The quoting keeps it on one line."""
        return f"{_ACTIONS[self.kind]} {json.dumps(self.target[:MAX_TARGET])}"

    def __str__(self) -> str:
        return f"the sandbox did not let it {self.action}. {self.advice}."


class DenialRecord(msgspec.Struct, kw_only=True):
    """A refusal, with how often it has happened in this process. It can be encoded as JSON."""

    backend: str
    kind: str
    target: str
    key: str
    value: str
    advice: str
    count: int
    first: float
    """In seconds since 1970, as is `last`."""
    last: float


class DenialLog:
    """The refusals of this process, by backend. Only the event loop's thread uses it."""

    def __init__(self) -> None:
        self._by_backend: dict[str, dict[tuple[str, str], DenialRecord]] = {}

    def add(self, backend: str, denial: Denial, redact: Callable[[str], str] = str) -> None:
        """`redact` removes the backend's secrets, which a child may have put into a path or a name."""
        records, now = self._by_backend.setdefault(backend, {}), time.time()
        # Files that one setting would allow, such as those of one folder, count as one refusal.
        identity = (denial.kind, denial.value or denial.target)
        if known := records.get(identity):
            known.count += 1
            known.last = now
            return
        if len(records) >= MAX_PER_BACKEND:
            stalest = min(records, key=lambda each: records[each].last)
            if now - records[stalest].last < FORGET_SECONDS:
                return
            del records[stalest]
        target, value, advice = map(redact, (denial.target, denial.value, denial.advice))
        denial = denial._replace(target=target, value=value, advice=advice)
        records[identity] = DenialRecord(backend=backend, **denial._asdict(), count=1, first=now, last=now)
        log.warning("backend %s: %s", backend, denial)
        if len(records) == MAX_PER_BACKEND:
            log.warning(
                "backend %s: the sandbox has refused so much that no more is reported for now", backend
            )

    def forget(self, backend: str) -> None:
        """For a backend whose settings have changed: they may allow it now, and the advice quotes the old."""
        self._by_backend.pop(backend, None)

    def all(self) -> list[DenialRecord]:
        return [record for records in self._by_backend.values() for record in records.values()]


DENIALS = DenialLog()
