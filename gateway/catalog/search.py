"""Finds tools among those that one caller may use at one endpoint."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gateway.auth.context import CallerContext
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.base.tasks import SingleFlight
from gateway.catalog.catalog import BackendCatalog
from gateway.catalog.fanout import read_listings
from gateway.catalog.listings import Listing
from gateway.catalog.merging import MergedList, merge_named
from gateway.catalog.search_index import SearchIndex
from gateway.catalog.view import View
from gateway.policy.disabled import DisabledTable
from gateway.protocol.apps import is_visible_to
from gateway.protocol.messages import Json, encode

MAX_CALLERS = 512
MAX_INDEXES = 32
CALLER_SECONDS = 300
INDEX_SECONDS = 3600


class CallerTools(NamedTuple):
    """The backends' tools that one caller may use, and what that list was made of."""

    merged: MergedList
    digest: bytes
    config_version: int
    disabled: DisabledTable | None
    listings: list[Listing]


class _Searchable(NamedTuple):
    """The tools that can be found, in the order in which their index has them."""

    tools: list[Json]
    search_index: SearchIndex


class ToolSearch:
    """An index holds exactly the tools of its caller, so no other tool can affect their order.

    Callers who see the same tools share one.
    """

    def __init__(self) -> None:
        self._by_caller: Cache[Principal, CallerTools] = Cache(MAX_CALLERS)
        self._lists: Cache[bytes, list[Json]] = Cache(MAX_INDEXES)
        """By digest. A long list for each caller would take memory, and prolong each garbage collection."""
        self._indexes: Cache[tuple[bytes, bytes], _Searchable] = Cache(MAX_INDEXES)
        self._building: SingleFlight[_Searchable] = SingleFlight()
        self._builder = ThreadPoolExecutor(1, "search")

    async def backend_tools(self, view: View, context: CallerContext) -> CallerTools:
        """Merging thousands of tools takes longer than a search, so the result is remembered."""
        catalogs = view.backends_offering("tools")
        listings = await read_listings(context, catalogs, "tools", view.config.settings.server.list_timeout)
        known = self._by_caller.get(view.caller)
        if known is None or not _is_current(known, view, listings):
            version, disabled = view.config.version, view.config.disabled  # They may change while it merges.
            merged = await merge_named(view, listings, "tools")
            digest = await asyncio.to_thread(_digest_of, merged.definitions)
            merged.definitions = self._lists.get(digest) or merged.definitions
            self._lists.put(digest, merged.definitions, CALLER_SECONDS)
            known = CallerTools(merged, digest, version, disabled, [*listings.values()])
        self._by_caller.put(view.caller, known, CALLER_SECONDS)
        known.merged.all_backends_down = bool(catalogs) and not listings
        return known

    async def find(self, listed: CallerTools, own_tools: list[Json], query: str, limit: int) -> list[Json]:
        """Returns whole definitions, the best first. `own_tools` are the gateway's."""

        async def build() -> _Searchable:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._builder, _indexed, listed.merged.definitions, own_tools)

        key = (listed.digest, _digest_of(own_tools))
        tools, index = searchable = self._indexes.get(key) or await self._building.run(key, build)
        self._indexes.put(key, searchable, INDEX_SECONDS)
        return [tools[position] for position in await asyncio.to_thread(index.search, query, limit)]


def _is_current(known: CallerTools, view: View, listings: dict[BackendCatalog, Listing]) -> bool:
    if known.config_version != view.config.version or known.disabled is not view.config.disabled:
        return False
    if len(known.listings) != len(listings):
        return False
    # A list that was read again with no change holds the same Item objects.
    pairs = zip(known.listings, listings.values(), strict=True)
    return all(old is new or old.items == new.items for old, new in pairs)


def _digest_of(tools: list[Json]) -> bytes:
    digest = hashlib.sha256()
    for tool in tools:
        digest.update(encode(tool))
    return digest.digest()


def _indexed(backend_tools: list[Json], own_tools: list[Json]) -> _Searchable:
    hidden = {tool["name"] for tool in own_tools}
    tools = [tool for tool in backend_tools if tool["name"] not in hidden and is_visible_to("model", tool)]
    tools += own_tools
    return _Searchable(tools, SearchIndex(tools))
