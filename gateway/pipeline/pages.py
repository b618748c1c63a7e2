"""`overflow: page`: the rest of a long result is kept for its user, who reads on with `read_more`."""

import re
import secrets
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.base.principal import Principal
from gateway.base.sealing import Sealer
from gateway.cluster.caps import put_within
from gateway.cluster.store import Store
from gateway.pipeline.page_bundles import ALL_BUNDLES, TENANT_BUNDLES, USER_BUNDLES, Bundle
from gateway.workers.pacing import paced

READ_MORE = "read_more"
KEEP_SECONDS = 600

_NAMESPACE = "pages"
_CURSOR = re.compile(r"([0-9a-f]{16})-([0-9]{1,4})-([0-9]{1,6})")
"""The id of the result, the number of the bundle, and the number of the page within it."""


class Page(NamedTuple):
    """One page, and the tool whose result it is from."""

    tool: str
    text: str
    next_cursor: str | None


def new_result_id() -> str:
    return secrets.token_hex(8)


def first_cursor(result_id: str) -> str:
    return f"{result_id}-0-0"


def how_to_read_on(cursor: str) -> str:
    return f'To read on, call {READ_MORE} with cursor "{cursor}".'


class PageStore:
    """Pages are sealed, so that only the user whose result it was can open them."""

    def __init__(self, store: Store, sealer: Sealer) -> None:
        self._store = store
        self._sealer = sealer

    async def keep(self, caller: Principal, result_id: str, bundles: list[Raw]) -> None:
        caps = [
            (f"{_NAMESPACE}/user/{caller.key}", USER_BUNDLES),
            (f"{_NAMESPACE}/tenant/{caller.tenant}", TENANT_BUNDLES),
            (_NAMESPACE, ALL_BUNDLES),
        ]
        async for number, bundle in paced(caller, enumerate(bundles)):
            key = f"{result_id}-{number}"
            sealed = self._sealer.seal(bytes(bundle), _NAMESPACE, caller.key_at_endpoint, key)
            await put_within(self._store, caps, key, sealed, KEEP_SECONDS)

    async def read(self, caller: Principal, cursor: str) -> Page | None:
        """None if the cursor is unknown, has expired, or is another user's or another endpoint's."""
        parts = _CURSOR.fullmatch(cursor)
        if not parts:
            return None
        result_id, number, page = parts[1], int(parts[2]), int(parts[3])
        key = f"{result_id}-{number}"
        plain = self._sealer.open(
            await self._store.get(_NAMESPACE, key) or b"", _NAMESPACE, caller.key_at_endpoint, key
        )
        bundle = msgspec.json.decode(plain, type=Bundle) if plain else None
        if bundle is None or page >= len(bundle.pages):
            return None
        next_cursor: str | None
        if page + 1 < len(bundle.pages):
            next_cursor = f"{key}-{page + 1}"
        else:
            next_cursor = None if bundle.last else f"{result_id}-{number + 1}-0"
        return Page(bundle.tool, bundle.pages[page], next_cursor)
