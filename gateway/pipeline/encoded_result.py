"""A result that is ready to be sent."""

import msgspec
from msgspec import Raw

from gateway.protocol.large_json import LargeJson


class EncodedResult(msgspec.Struct):
    """A finished result, as text, so that the bytes whose size was checked are the ones sent."""

    json: Raw | LargeJson
    is_error: bool = False
    redactions: int = 0
    is_cut: bool = False
    bundles: list[Raw] | None = None
    """The pages that were cut off, until they are stored."""
