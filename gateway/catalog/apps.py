"""Lets the pages of MCP Apps call their backend's tools.

A page was written for its server alone, so it calls `get-time` and not `clock_get-time`. Its call looks like
any other, and does not say which page made it. So a bare name is served only where it can mean one tool.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gateway.catalog.catalog import BackendCatalog
from gateway.catalog.items import Item, report_withheld
from gateway.catalog.listings import Listing
from gateway.catalog.view import NOT_PINNED, View
from gateway.policy.decision import Decision
from gateway.policy.disabled import DISABLED
from gateway.protocol.apps import for_pages_only, is_visible_to, without_page
from gateway.protocol.messages import Json
from gateway.protocol.names import public_name
from gateway.workers.pacing import paced


class PageTool(NamedTuple):
    """A tool that a page may call by its backend's own name for it."""

    catalog: BackendCatalog
    item: Item


async def page_tools(view: View, listings: Mapping[BackendCatalog, Listing]) -> list[PageTool]:
    """The tools of each backend of which the caller can be shown a page.

    Those that the policy denies are among them. A page's call for one must be refused, and must not go to
    another backend's tool of the same name.
    """
    tools = []
    for catalog, listing in listings.items():
        if listing.tools_with_pages and await _shows_a_page(view, catalog, listing):
            items = paced(view.caller, listing.items.values())
            tools += [PageTool(catalog, item) async for item in items if is_visible_to("app", item.listed)]
    return tools


async def _shows_a_page(view: View, catalog: BackendCatalog, listing: Listing) -> bool:
    async for tool in paced(view.caller, listing.tools_with_pages):
        if view.decide_item(catalog.name, "tools", tool).listed:
            return True
    return False


async def fit_pages(
    view: View, listings: Mapping[BackendCatalog, Listing], listed: dict[str, Json], sources: dict[str, Item]
) -> list[Json]:
    """Takes from `listed` the pages whose calls would go astray, and returns the tools under bare names.

    `sources` has the item behind each name in `listed`. Clients look a page's call up in the list before they
    send it on, which is why the bare names are listed too.
    """
    tools = await page_tools(view, listings)
    if not tools:
        return []
    names = {item: name for name, item in sources.items()}
    astray = set()
    async for catalog, item in paced(view.caller, tools):
        if sources.get(item.name, item) is not item:
            why = f"its calls of {item.name} would reach another tool of that name; set `prefix` on both"
            report_withheld(catalog.name, "its page", "collision", why)
            astray.add(catalog)
    async for tool in paced(
        view.caller, [tool for each in astray for tool in listings[each].tools_with_pages]
    ):
        if tool in names:
            listed[names[tool]] = without_page(listed[names[tool]])
    counts = Counter(item.name for _, item in tools)
    return [
        for_pages_only(listed[names[item]], item.name)
        async for _, item in paced(view.caller, tools)
        if item in names
        and counts[item.name] == 1
        and public_name("", item.name) == item.name
        and not _is_taken(view, listings, item.name)
    ]


def _is_taken(view: View, listings: Mapping[BackendCatalog, Listing], name: str) -> bool:
    for catalog, listing in listings.items():
        item = view.find(catalog, listing, name)
        if item and keeps_its_name(view.decide_item(catalog.name, "tools", item)):
            return True
    return False


def keeps_its_name(decision: Decision) -> bool:
    """Whether a tool with this decision keeps pages from using its name for another backend's tool.

    One that the policy denies does not, or any backend could stop another's page by listing a name. One that
    is only disabled or not yet pinned does, since clients may still have it in their lists.
    """
    return decision.allowed or decision.listed or decision is DISABLED or decision is NOT_PINNED
