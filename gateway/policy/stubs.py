"""What a policy test says that an outside check would answer."""

from typing import Literal, TypeAlias

from gateway.config.reader import Section


class StubbedRedaction(Section, frozen=True, kw_only=True):
    """The check allows the call, once these texts have been taken out of its arguments."""

    redact: frozenset[str]
    """The texts that the check would have replaced with [redacted]."""


CheckStub: TypeAlias = Literal["allow", "deny", "confirm"] | StubbedRedaction
