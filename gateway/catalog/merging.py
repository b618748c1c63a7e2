"""One list made of all the backends' lists, holding what the caller may see."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from gateway.auth.context import CallerContext
from gateway.catalog.apps import fit_pages
from gateway.catalog.catalog import BackendCatalog
from gateway.catalog.fanout import read_listings
from gateway.catalog.items import KINDS, Item, report_withheld, withhold
from gateway.catalog.listings import DATA_KINDS, Listing
from gateway.catalog.skills import served_skill
from gateway.catalog.view import NamedKind, View
from gateway.policy.decision import Decision
from gateway.policy.labels import Labels
from gateway.protocol.apps import is_page
from gateway.protocol.messages import Json, without
from gateway.workers.pacing import paced
from gateway.workers.pool import workers

_Listings = dict[BackendCatalog, Listing]


@dataclass
class MergedList:
    """The definitions as a client gets them, and what else the merging has found out."""

    definitions: list[Json]
    ttl_ms: int = 0
    """The shortest of the backends' own hints, or 0 if any backend is missing."""
    all_backends_down: bool = False
    largest_size: int = 0
    """About that of the largest definition, in bytes."""
    has_paging: bool = False
    """Whether any of these has `overflow: page`."""
    tools_for_pages: list[Json] = field(default_factory=list)
    """Some of the tools again, under the bare names by which the pages of MCP Apps call them."""
    untrusted: dict[tuple[str, bool], Labels] = field(default_factory=dict)
    """The labels of the resources for which `listing_marks` holds, by backend and by `private`."""


async def merged_list(view: View, context: CallerContext, kind: str) -> MergedList:
    """`kind` is a key of KINDS."""
    capability = KINDS[kind].capability
    catalogs = view.backends_offering(capability)
    listings = await read_listings(context, catalogs, kind, view.config.settings.server.list_timeout)
    if kind in DATA_KINDS:
        merged = await _by_uri(view, listings, kind)
    elif kind == "resourceTemplates":
        merged = MergedList(await _templates(view, listings))
    else:
        merged = await merge_named(view, listings, "tools" if kind == "tools" else "prompts")
    merged.all_backends_down = bool(catalogs) and not listings
    merged.largest_size = max((listing.largest_size for listing in listings.values()), default=0)
    if len(listings) == len(catalogs):
        hints = [listing.ttl_ms for listing in listings.values() if listing.declares(kind)]
        merged.ttl_ms = min(hints, default=0)
    return merged


def _paced_items(view: View, listings: _Listings) -> AsyncIterator[tuple[BackendCatalog, Item]]:
    items = ((catalog, item) for catalog, listing in listings.items() for item in listing.items.values())
    return paced(view.caller, items)


async def merge_named(view: View, listings: _Listings, kind: NamedKind) -> MergedList:
    listed: dict[str, Json] = {}
    sources: dict[str, Item] = {}
    has_paging = False
    renaming = {
        each for each in listings if view.overrides(each.name) is not None or view.is_alone(each.name)
    }
    async for catalog, item in _paced_items(view, listings):
        name = item.public
        decision = view.decide_item(catalog.name, kind, item)
        if not decision.listed:
            continue
        if catalog in renaming:
            name = view.name_of(catalog, item)
            if view.find(catalog, listings[catalog], name) is not item:
                report_withheld(catalog.name, name, "collision", "`overrides` gives its name to another")
                continue
        if name in listed:
            report_withheld(catalog.name, name, "collision", "an earlier backend has this name; set `prefix`")
            continue
        try:
            listed[name] = view.definition_of(catalog, item, decision)
        except Exception as problem:
            withhold(catalog.name, name, problem)
            continue
        sources[name] = item
        if decision.grant.overflow == "page":
            has_paging = True
    tools_for_pages = await fit_pages(view, listings, listed, sources)
    return MergedList(list(listed.values()), has_paging=has_paging, tools_for_pages=tools_for_pages)


async def _by_uri(view: View, listings: _Listings, kind: str) -> MergedList:
    """Resources, or skills."""
    listed: list[Json] = []
    merged = MergedList(listed)
    async for catalog, item in _paced_items(view, listings):
        uri = item.name
        _, decisions = view.decide_resource(uri)
        if catalog.name not in decisions or not decisions[catalog.name].listed:
            continue
        if sum(uri in other.items for rival, other in listings.items() if rival.name in decisions) > 1:
            report_withheld(catalog.name, uri, "collision", "another backend has this URI too")
        elif kind == "resources":
            decision = decisions[catalog.name]
            listed.append(await listed_resource(view, catalog, item, decision))
            if listing_marks(uri, decision):
                merged.untrusted[catalog.name, decision.labels.private] = decision.labels
        elif skill := await served_skill(view, catalog, item):
            listed.append(skill)
    return merged


def listing_marks(uri: str, decision: Decision) -> bool:
    """Whether being told of a resource counts as reading it, for flow rules.

    The name of an `untrusted` one, such as a ticket's title, is a stranger's text too. An app's page is part
    of its server, as a tool's description is.
    """
    return decision.labels.untrusted and not is_page(uri)


async def listed_resource(view: View, catalog: BackendCatalog, item: Item, decision: Decision) -> Json:
    if not decision.grant.redact:
        return item.listed
    # The URI stays as it is, or the resource could not be read.
    redactor = catalog.backend.secrets.redactor(view.caller, {}, decision.grant.redact)
    described = await workers.run_if_slow(view.caller, redactor.json, without(item.listed, "uri"))
    return described | {"uri": item.name}


async def _templates(view: View, listings: _Listings) -> list[Json]:
    """A template that two backends have is left out, since a completion for it could not be routed."""
    items = [
        item
        async for catalog, item in _paced_items(view, listings)
        if view.decide_template(catalog.name, item.name).listed
    ]
    counts = Counter(item.name for item in items)
    return [item.listed for item in items if counts[item.name] == 1]
