"""What a job needs to know: which messages are large, and how to return much without holding up the loop."""

from typing import TypeAlias

from msgspec import Raw

from gateway.protocol.errors import Failure
from gateway.protocol.large_json import LargeJson
from gateway.protocol.messages import Json, encode

LARGE = 64 * 2**10
"""A message of more bytes than this is parsed, checked and redacted in a worker."""
HUGE = 5 * 2**20
"""Filling or copying a new buffer of over this many bytes in one go would hold up the event loop."""
LONG_TRANSFER = 2 * 2**20
"""Past this many bytes, a message is moved with a rest after each slice."""
MAX_PARSED_SIZE = 256 * 2**10
"""The most that a job returns of one message as parsed values. They take the loop a few milliseconds."""
_SHORT_MEMBER = 1024

Payload: TypeAlias = bytes | bytearray
"""The bytes of a message."""


def as_json(text: Payload) -> Raw | LargeJson:
    """Lets checked JSON text stand for its value in a message."""
    return Raw(text) if len(text) <= LARGE else LargeJson(text)


def compacted(checked: Json, room: int = MAX_PARSED_SIZE) -> Json:
    """If the object is larger than `room`, its long members are returned as text.

    Raises Failure if even its short members come to more.
    """
    if len(encode(checked)) <= room:
        return checked
    texts = {key: encode(value) for key, value in checked.items()}
    long = {key: as_json(text) for key, text in texts.items() if len(text) > _SHORT_MEMBER}
    if len(encode(checked | dict.fromkeys(long))) > room:
        raise Failure("output_size", "The backend sent a message with too many fields.")
    return checked | long
