"""From the name or URI in a request to the backend that has it, and the policy's decision.

Whatever the caller may not see is refused in the same words as what does not exist.
"""

import asyncio

import msgspec

from gateway.auth.context import CallerContext
from gateway.auth.tokens.resource import Resource
from gateway.backends.backend import Backend
from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.catalog.apps import keeps_its_name, page_tools
from gateway.catalog.catalog import BackendCatalog
from gateway.catalog.items import Item
from gateway.catalog.listings import Listing
from gateway.catalog.view import NamedKind, View, Views
from gateway.policy.decision import DEFAULT_DENY, Decision
from gateway.policy.disabled import DISABLED
from gateway.protocol.apps import is_page, page_of
from gateway.protocol.errors import Failure, Refusal
from gateway.protocol.messages import Json
from gateway.protocol.names import MAX_URI_LENGTH
from gateway.protocol.skills import folder_of, has_skill_scheme
from gateway.telemetry.record import MAX_TEXT
from gateway.workers.pacing import paced


class Target(msgspec.Struct, frozen=True):
    """Where a call goes, and under which decision."""

    catalog: BackendCatalog
    backend: Backend
    instance_key: InstanceKey
    decision: Decision
    name: str
    """The name or URI as the backend knows it."""
    item: Item | None = None
    """The tool or prompt. A resource has none."""
    pinned_digests: frozenset[str] = frozenset()
    """For a file of a pinned skill, what its content must match."""

    @classmethod
    def of(
        cls,
        catalog: BackendCatalog,
        context: CallerContext,
        decision: Decision,
        name: str,
        item: Item | None = None,
    ) -> "Target":
        instance_key = catalog.backend.pool.key_for(context.caller, context.session)
        return cls(catalog, catalog.backend, instance_key, decision, name, item)


class NotVisible(Refusal):
    """To the client, the name or URI does not exist. If it does, `target` is where it would have gone."""

    def __init__(self, reason: str, message: str, target: Target | None, data: Json | None = None) -> None:
        super().__init__(reason, message, data=data)
        self.target = target

    def explain(self, decision: Decision, detail: str) -> None:
        """Gives the audit line its reason. The client's answer stays the same."""
        self.detail = detail
        if decision is DISABLED:
            self.reason = "disabled"


class Router:
    """Each method notes the backend and the rule in the audit entry, and raises Refusal for an unknown name.

    A `find_` method also returns what the caller can see but lacks the scopes for, so its user must check
    `decision.allowed`. An `allowed_` method raises a challenge for those scopes instead.
    """

    def __init__(self, views: Views, resource: Resource, list_timeout: float) -> None:
        self._views = views
        self._resource = resource
        self._list_timeout = list_timeout

    def challenge(self, caller: Principal, decision: Decision) -> Refusal:
        """Names the scopes that the decision needs, so that the client can ask its user for them."""
        return self._resource.insufficient_scope(caller, decision.missing_scopes)

    def _allowed(self, caller: Principal, target: Target) -> Target:
        if not target.decision.allowed:
            raise self.challenge(caller, target.decision)
        return target

    async def allowed_name(self, context: CallerContext, kind: NamedKind, name: object) -> Target:
        return self._allowed(context.caller, await self.find_name(context, kind, name))

    async def allowed_again(self, context: CallerContext, tool: str) -> Target:
        """For a task or a page, which holds its tool's `Item.public`: the name before any override."""
        return self._allowed(context.caller, await self.find_name(context, "tools", tool, is_original=True))

    async def allowed_uri(self, context: CallerContext, uri: object) -> Target:
        return self._allowed(context.caller, await self.find_uri(context, uri))

    async def find_name(
        self,
        context: CallerContext,
        kind: NamedKind,
        name: object,
        *,
        is_original: bool = False,
        shows_pages: bool = False,
    ) -> Target:
        """`shows_pages` says that the client has declared the MCP Apps extension."""
        if type(name) is not str:
            raise Refusal("malformed", "`name` must be a string.")
        view, audit, caller = self._views.of(context), context.audit, context.caller
        record = audit.record
        record.tool = name[:MAX_TEXT]
        candidates = view.backends(name)
        failure = hidden = None
        # Cached lists come first, so that a call does not wait for a backend that it does not need.
        for read_again in (False, True):
            for catalog in candidates:
                backend = catalog.backend
                instance_key = backend.pool.key_for(caller, context.session)
                entry = catalog.cache.entry(caller, kind, instance_key)
                listing = entry.listing
                if (read_again or entry.must_be_read) and view.offers(backend.name, kind):
                    if listing is None and len(candidates) == 1:
                        self._challenge_early(view, context, backend, kind, name)
                    timeout = None if catalog is candidates[-1] else self._list_timeout
                    if listing and listing.is_restored:
                        # A saved list decides no call. It only shows which backend is worth waiting for.
                        timeout = None if name in listing.items else timeout
                        listing = None
                    try:
                        listing = await catalog.listing(context, kind, timeout)
                    except Failure as error:
                        entry.missed = True
                        # Only a caller who may use the name is told that its backend is down.
                        if not failure and view.decide_name(backend, kind, name).allowed:
                            failure, record.backend = error, backend.name
                    # Reading the list may have shown the backend's era, on which the key depends.
                    instance_key = backend.pool.key_for(caller, context.session)
                if listing is None:
                    continue
                item = listing.items.get(name) if is_original else view.find(catalog, listing, name)
                if item is None:
                    continue
                decision = view.decide_item(backend.name, kind, item)
                record.backend, record.rule = backend.name, decision.rule
                record.tool = audit.tool_label = item.public
                target = Target(catalog, backend, instance_key, decision, item.name, item)
                if decision.allowed or decision.listed:
                    return target
                hidden = target
        if failure:
            raise failure
        is_free = hidden is None or (shows_pages and not keeps_its_name(hidden.decision))
        may_be_bare = is_free and kind == "tools" and not is_original
        if may_be_bare and (bare := await self._find_bare_name(view, context, name)):
            if bare.decision.allowed or bare.decision.listed:
                return bare
            hidden = bare
        record.rule = record.rule or DEFAULT_DENY.rule
        reason = "policy" if audit.tool_label else "unknown_name"
        refusal = NotVisible(reason, f"Unknown {kind.removesuffix('s')}: {name[:MAX_TEXT]}", hidden)
        if hidden:
            refusal.explain(
                hidden.decision, view.why_denied(hidden.backend.name, kind, hidden.name, hidden.decision)
            )
        elif unlisted := view.denial_of_unlisted(kind, name[:MAX_TEXT]):
            record.backend, decision, detail = unlisted
            record.rule = decision.rule
            refusal.explain(decision, detail)
        raise refusal

    async def _find_bare_name(self, view: View, context: CallerContext, name: str) -> Target | None:
        """The tool that the page of an MCP App means by a name without a prefix, whatever the decision."""
        listings = await self._known_tools(view, context)
        targets = [
            Target.of(catalog, context, view.decide_item(catalog.name, "tools", item), item.name, item)
            for catalog, item in await page_tools(view, listings)
            if item.name == name
        ]
        visible = [
            view.name_of(target.catalog, target.item)
            for target in targets
            if target.item and target.decision.listed
        ]
        if len(targets) > 1 and visible:
            raise Refusal(
                "ambiguous_name",
                f"Several backends' pages call a tool {name[:MAX_TEXT]}, so the gateway cannot tell which is "
                f"meant. Call {' or '.join(visible)}.",
            )
        if not targets:
            return None
        target, audit = targets[0], context.audit
        if listings[target.catalog].is_restored:
            raise Failure("backend_down", "The backend is still starting. Try again shortly.")
        assert target.item
        audit.record.backend, audit.record.rule = target.backend.name, target.decision.rule
        audit.record.tool = audit.tool_label = target.item.public
        return target

    async def _known_tools(self, view: View, context: CallerContext) -> dict[BackendCatalog, Listing]:
        """Pages call often, so a list is read only if it is not known, or is known to have changed."""
        known, unknown = {}, []
        for catalog in view.backends_offering("tools"):
            instance_key = catalog.backend.pool.key_for(context.caller, context.session)
            entry = catalog.cache.entry(context.caller, "tools", instance_key)
            if entry.must_be_read:
                unknown.append(catalog)
            if entry.listing:
                known[catalog] = entry.listing
        return known | await self._listings(context, unknown, "tools")

    def _challenge_early(
        self, view: View, context: CallerContext, backend: Backend, kind: NamedKind, name: str
    ) -> None:
        """A challenge for more scopes need not wait for a backend that is slow to start, or down."""
        decision = view.decide_name(backend, kind, name)
        if decision.missing_scopes:
            record = context.audit.record
            record.backend, record.rule = backend.name, decision.rule
            raise self.challenge(context.caller, decision)

    async def find_uri(self, context: CallerContext, uri: object) -> Target:
        if type(uri) is not str or len(uri) > MAX_URI_LENGTH:
            raise Refusal("malformed", f"`uri` must be a string of at most {MAX_URI_LENGTH} characters.")
        view, record = self._views.of(context), context.audit.record
        without_query = uri.partition("?")[0]
        record.tool, record.rule = without_query[:MAX_TEXT], DEFAULT_DENY.rule
        checked_uri, decisions = view.decide_resource(uri)
        catalogs = [catalog for catalog in view.backends() if catalog.name in decisions]
        if len(decisions) > 1:
            catalogs = await self._break_tie(context, catalogs, checked_uri)
            record.rule = "no single backend lists it"
            # A reload or a `disable` may have come during that wait, when the request had no backend yet.
            _, latest = view.decide_resource(uri)
            catalogs = [catalog for catalog in catalogs if catalog.name in latest]
            decisions = {catalog.name: latest[catalog.name] for catalog in catalogs}
        hidden = None
        if len(catalogs) == 1:
            catalog, decision = catalogs[0], decisions[catalogs[0].name]
            record.backend, record.rule = catalog.name, decision.rule
            if decision.grant.redact:  # A URI is a resource's argument, and may hold what must not be logged.
                redactor = catalog.backend.secrets.redactor(context.caller, {}, decision.grant.redact)
                record.tool = redactor.text(without_query)[:MAX_TEXT]
            if catalog.preloading and decision.allowed:
                # The caller can then take the spare instance over, instead of starting a second beside it.
                await asyncio.wait([catalog.preloading])
            target = Target.of(catalog, context, decision, checked_uri)
            if digests := view.pinned_digests(catalog.name, checked_uri):
                target = msgspec.structs.replace(target, pinned_digests=digests)
            if decision.allowed or decision.listed:
                return target
            hidden = target
        refusal = NotVisible("policy", "Resource not found", hidden, {"uri": uri})
        if len(decisions) == 1:
            ((backend, decision),) = decisions.items()
            refusal.explain(decision, view.why_denied(backend, "resources", checked_uri, decision))
        raise refusal

    async def find_template(self, context: CallerContext, template: str) -> Target:
        view, record = self._views.of(context), context.audit.record
        record.tool, record.rule = template[:MAX_TEXT], DEFAULT_DENY.rule
        listings = await self._listings(context, view.backends_offering("resources"), "resourceTemplates")
        # Only a backend's own template is compared with the policy, as that is too slow for a client's text.
        decisions = {
            catalog: view.decide_template(catalog.name, template)
            for catalog, listing in listings.items()
            if template in listing.items
        }
        visible = [catalog for catalog, decision in decisions.items() if decision.listed]
        if len(visible) != 1:
            raise Refusal("policy", "Resource not found", data={"uri": template[:MAX_URI_LENGTH]})
        catalog = visible[0]
        record.backend, record.rule = catalog.name, decisions[catalog].rule
        return Target.of(catalog, context, decisions[catalog], template)

    async def _break_tie(
        self, context: CallerContext, tied: list[BackendCatalog], uri: str
    ) -> list[BackendCatalog]:
        """Breaks a tie between policies: by the URI itself, or else by a template that it begins like."""
        resources = await self._listings(context, tied, "resources")
        skills = await self._listings(context, tied, "skills")
        having = {catalog for catalog, listing in resources.items() if uri in listing.items}
        for catalog, listing in skills.items():
            async for skill in paced(context.caller, listing.items.values()):
                if f"{uri}/".startswith(folder_of(skill.listed)):
                    having.add(catalog)
        if not having and is_page(uri):  # A page need not be listed as a resource.
            for catalog, listing in (await self._listings(context, tied, "tools")).items():
                async for tool in paced(context.caller, listing.tools_with_pages):
                    if page_of(tool.listed) == uri:
                        having.add(catalog)
        if not having and has_skill_scheme(uri):  # Nor need a skill be listed.
            having = {catalog for catalog, listing in skills.items() if listing.declares("skills")}
        if not having:
            for catalog, listing in (await self._listings(context, tied, "resourceTemplates")).items():
                async for template in paced(context.caller, listing.items):
                    if uri.startswith(template.partition("{")[0]):
                        having.add(catalog)
        return list(having)

    async def _listings(
        self, context: CallerContext, catalogs: list[BackendCatalog], kind: str
    ) -> dict[BackendCatalog, Listing]:
        """Leaves out the backends whose list cannot be read."""
        timeout = self._list_timeout if len(catalogs) > 1 else None
        reads = (catalog.listing(context, kind, timeout) for catalog in catalogs)
        outcomes = zip(catalogs, await asyncio.gather(*reads, return_exceptions=True), strict=True)
        return {catalog: listing for catalog, listing in outcomes if isinstance(listing, Listing)}
