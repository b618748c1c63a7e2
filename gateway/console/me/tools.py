"""The section that lists the tools which a person's AI client would be given."""

from typing import NamedTuple

from gateway.auth.context import CallerContext
from gateway.catalog.catalog import BackendCatalog, Catalog
from gateway.catalog.fanout import read_listings
from gateway.catalog.listings import Listing
from gateway.catalog.view import View
from gateway.config.credentials import CallerTokenExchange
from gateway.console.layout import contains
from gateway.console.me.page import Card, Visitor
from gateway.policy.live_config import LiveConfig
from gateway.web.routing import audit_of
from gateway.workers.pacing import paced

WAIT_SECONDS = 2
"""For backends whose lists are not known yet. The page says which have not answered."""
MAX_TOOLS_SHOWN = 200
FEW_TOOLS = 20
"""Up to this many are shown before the person has chosen a backend or searched."""


class Tool(NamedTuple):
    """One row of the list."""

    backend: str
    name: str
    description: str
    needs_confirmation: bool
    needs_approval: bool
    needs_more_scopes: bool


class Tools(NamedTuple):
    """What the section shows."""

    counts: dict[str, int | None]
    """How many tools each backend has for the person, or None if its list could not be read."""
    backend: str
    search: str
    tools: list[Tool]
    left_out: int


class ToolsSection(Card):
    """The parameter `backend` chooses whose tools are listed, and `tool` searches names and descriptions."""

    name, title, icon = "tools", "Your tools", "tools"

    def __init__(self, config: LiveConfig, catalog: Catalog) -> None:
        self._config = config
        self._catalog = catalog

    async def read(self, visitor: Visitor) -> Tools:
        query = visitor.request.query_params
        backend, search = query.get("backend", ""), query.get("tool", "").strip()
        by_backend = await self._by_backend(visitor)
        counts = {name: None if tools is None else len(tools) for name, tools in by_backend.items()}
        found = [tool for tools in by_backend.values() for tool in tools or ()]
        if search:
            found = [tool for tool in found if contains(search, tool.name, tool.description)]
        elif backend or len(found) > FEW_TOOLS:
            found = [tool for tool in found if tool.backend == backend]
        return Tools(counts, backend, search, found[:MAX_TOOLS_SHOWN], len(found[MAX_TOOLS_SHOWN:]))

    async def _by_backend(self, visitor: Visitor) -> dict[str, list[Tool] | None]:
        caller = visitor.caller
        if caller is None:
            return {}
        view = View(self._config, self._catalog, caller)
        offering = view.backends_offering("tools")
        # A browser has no token to exchange, and a failed read would be shared with the person's clients.
        readable = [
            each for each in offering if not isinstance(each.backend.settings.auth, CallerTokenExchange)
        ]
        audit = audit_of(visitor.request.scope)
        context = CallerContext(caller, self._config.limits_for(caller), audit, None, "")
        listings = await read_listings(context, readable, "tools", WAIT_SECONDS, longest=WAIT_SECONDS)
        found: dict[str, list[Tool] | None] = {}
        for catalog in offering:
            if catalog not in listings:
                found[catalog.name] = None
            elif tools := await _listed(view, catalog, listings[catalog]):
                found[catalog.name] = tools
        return found


async def _listed(view: View, catalog: BackendCatalog, listing: Listing) -> list[Tool]:
    tools = []
    async for item in paced(view.caller, listing.items.values()):
        decision = view.decide_item(catalog.name, "tools", item)
        if decision.listed:
            definition = view.definition_of(catalog, item, decision)
            name, description = definition["name"], str(definition.get("description", ""))
            tools.append(
                Tool(
                    catalog.name,
                    name,
                    description,
                    needs_confirmation=bool(decision.grant.confirm),
                    needs_approval=bool(decision.grant.approvers),
                    needs_more_scopes=bool(decision.missing_scopes),
                )
            )
    return tools
