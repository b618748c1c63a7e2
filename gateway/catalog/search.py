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

MAX_CALLERS = 256
MAX_INDEXES = 32
CALLER_SECONDS = 300
INDEX_SECONDS = 3600


class _Remembered(NamedTuple):
    """A caller's merged list, and what it was made of."""

    config_version: int
    disabled: DisabledTable | None
    listings: list[Listing]
    merged: MergedList


class _Searchable(NamedTuple):
    """The tools that a caller can find, and the key of their index."""

    merged: MergedList
    own_tools: list[Json]
    tools: list[Json]
    digest: bytes


class ToolSearch:
    """An index holds exactly the tools of its caller, so no other tool can affect their order.

    Callers who see the same tools share one.
    """

    def __init__(self) -> None:
        self._remembered: Cache[Principal, _Remembered] = Cache(MAX_CALLERS)
        self._searchable: Cache[Principal, _Searchable] = Cache(MAX_CALLERS)
        self._indexes: Cache[bytes, SearchIndex] = Cache(MAX_INDEXES)
        self._building: SingleFlight[SearchIndex] = SingleFlight()
        self._builder = ThreadPoolExecutor(1, "search")

    async def backend_tools(self, view: View, context: CallerContext) -> MergedList:
        """As `merged_list`. Merging thousands of tools takes longer than a search, so it is remembered."""
        catalogs = view.backends_offering("tools")
        listings = await read_listings(context, catalogs, "tools", view.config.settings.server.list_timeout)
        known = self._remembered.get(view.caller)
        if known is None or not _is_current(known, view, listings):
            version, disabled = view.config.version, view.config.disabled  # They may change while it merges.
            merged = await merge_named(view, listings, "tools")
            known = _Remembered(version, disabled, [*listings.values()], merged)
            self._remembered.put(view.caller, known, CALLER_SECONDS)
        known.merged.all_backends_down = bool(catalogs) and not listings
        return known.merged

    async def find(
        self, caller: Principal, merged: MergedList, own_tools: list[Json], query: str, limit: int
    ) -> list[Json]:
        """Returns whole definitions, the best first. `own_tools` are the gateway's."""
        searchable = self._searchable.get(caller)
        if searchable is None or searchable.merged is not merged or searchable.own_tools != own_tools:
            searchable = await asyncio.to_thread(_searchable, merged, own_tools)
            self._searchable.put(caller, searchable, CALLER_SECONDS)
        tools, digest = searchable.tools, searchable.digest
        index = self._indexes.get(digest) or await self._building.run(digest, lambda: self._build(tools))
        self._indexes.put(digest, index, INDEX_SECONDS)
        return [tools[position] for position in await asyncio.to_thread(index.search, query, limit)]

    async def _build(self, tools: list[Json]) -> SearchIndex:
        return await asyncio.get_running_loop().run_in_executor(self._builder, SearchIndex, tools)


def _is_current(known: _Remembered, view: View, listings: dict[BackendCatalog, Listing]) -> bool:
    if known.config_version != view.config.version or known.disabled is not view.config.disabled:
        return False
    if len(known.listings) != len(listings):
        return False
    # A list that was read again with no change holds the same Item objects.
    pairs = zip(known.listings, listings.values(), strict=True)
    return all(old is new or old.items == new.items for old, new in pairs)


def _searchable(merged: MergedList, own_tools: list[Json]) -> _Searchable:
    hidden = {tool["name"] for tool in own_tools}
    tools = [
        tool for tool in merged.definitions if tool["name"] not in hidden and is_visible_to("model", tool)
    ]
    tools += own_tools
    digest = hashlib.sha256()
    for tool in tools:
        digest.update(encode(tool))
    return _Searchable(merged, own_tools, tools, digest.digest())
