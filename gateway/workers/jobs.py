"""What both the gateway and its workers need to know of a job."""

from typing import TypeAlias

from msgspec import Raw

from gateway.protocol.large_json import LargeJson

LARGE = 64 * 2**10
"""A message of more bytes than this is parsed, checked and redacted in a worker."""

Payload: TypeAlias = bytes | bytearray
"""The bytes of a message, on their way to a job or back."""


def as_json(text: Payload) -> Raw | LargeJson:
    """Lets checked JSON text stand for its value in a message."""
    return Raw(text) if len(text) <= LARGE else LargeJson(text)
