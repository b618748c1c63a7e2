"""Splits the rest of a long result into pages, and packs those as they are stored. A worker can run it."""

import msgspec
from msgspec import Raw

from gateway.output.bounds import split_pages
from gateway.protocol.errors import Failure
from gateway.protocol.messages import encode

BUNDLE_SIZE = 256 * 2**10
"""Pages are kept in bundles of about this size, so that counting bundles bounds memory."""
USER_BUNDLES, TENANT_BUNDLES, ALL_BUNDLES = 256, 512, 1024


class Bundle(msgspec.Struct):
    """Consecutive pages of one result, stored as one value."""

    tool: str
    pages: list[str]
    last: bool


def encoded_bundles(tool: str, text: str, page_size: int, untrusted_from: str) -> list[Raw]:
    bundles: list[list[str]] = []
    bundle_size = 0
    for page in split_pages(text, min(page_size, BUNDLE_SIZE), untrusted_from):
        size = len(encode(page))
        if not bundles or bundle_size + size > BUNDLE_SIZE:
            bundles.append([])
            bundle_size = 0
        bundles[-1].append(page)
        bundle_size += size
    if len(bundles) > USER_BUNDLES:
        raise Failure(
            "output_size",
            "The result is too large to keep in pages. The tool did run. Ask for less at a time.",
        )
    return [Raw(encode(Bundle(tool, pages, last=pages is bundles[-1]))) for pages in bundles]
