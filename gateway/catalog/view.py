"""What one caller sees. Lists, calls, completions and subscriptions all ask here, so they cannot disagree."""

from typing import Literal, TypeAlias

import msgspec

from gateway.auth.context import CallerContext
from gateway.backends.backend import Backend
from gateway.base.principal import Principal
from gateway.catalog.catalog import BackendCatalog, Catalog
from gateway.catalog.items import Item, report_withheld
from gateway.catalog.listings import Listing
from gateway.output.invisible import invisible_text_in
from gateway.policy.decision import DEFAULT_DENY, Decision
from gateway.policy.disabled import DISABLED
from gateway.policy.document import Kind
from gateway.policy.endpoints import REMOVED, Endpoint
from gateway.policy.live_config import LiveConfig
from gateway.policy.lock import LOCK_NAME
from gateway.policy.overrides import Overrides
from gateway.policy.wording import why_denied
from gateway.protocol.messages import Json
from gateway.protocol.names import public_name

NamedKind: TypeAlias = Literal["tools", "prompts"]

NOT_PINNED = Decision(rule=LOCK_NAME, why="its definition is new or has changed")


class View(msgspec.Struct, frozen=True):
    """Combines the policies, the pins, what is disabled, the endpoint and the backends' settings."""

    config: LiveConfig
    catalog: Catalog
    caller: Principal

    @property
    def endpoint(self) -> Endpoint | None:
        """None at the gateway's `url` itself, which serves all that the policies allow."""
        name = self.caller.endpoint
        return self.config.endpoints.get(name, REMOVED) if name else None

    @property
    def is_searched(self) -> bool:
        """Whether tools are found by a search here, and not listed."""
        endpoint = self.endpoint
        return endpoint is not None and endpoint.settings.search

    def is_alone(self, backend: str) -> bool:
        """Whether the caller is at this backend's own URL, where names have no prefix."""
        return self.caller.endpoint == backend

    def prefix_of(self, backend: Backend) -> str:
        return "" if self.is_alone(backend.name) else backend.prefix

    def backends(self, name: str | None = None, *, with_disabled: bool = False) -> list[BackendCatalog]:
        """Those that can serve the caller. With a name, only those whose prefix it has."""
        if self.config.disabled and not with_disabled:
            return self._not_disabled(self.backends(name, with_disabled=True))
        if self.caller.endpoint and (alone := self.catalog.by_backend.get(self.caller.endpoint)):
            return [alone] if alone.backend.serves(self.caller) else []
        candidates = self.catalog.by_backend.values() if name is None else self.catalog.with_prefix_of(name)
        found = []
        for catalog in candidates:
            if catalog.backend.serves(self.caller):
                found.append(catalog)
        return found

    def _not_disabled(self, catalogs: list[BackendCatalog]) -> list[BackendCatalog]:
        return [catalog for catalog in catalogs if not self._is_disabled(catalog.name)]

    def _is_disabled(self, backend: str, kind: Kind | None = None, own_name: str | None = None) -> bool:
        disabled, tool = self.config.disabled, own_name if kind == "tools" else None
        return disabled is not None and disabled.covers(backend, tool, self.caller.tenant)

    def _unless_disabled(self, decision: Decision, backend: str, kind: Kind, own_name: str) -> Decision:
        return DISABLED if decision.listed and self._is_disabled(backend, kind, own_name) else decision

    def offers(self, backend: str, kind: Kind) -> bool:
        """Whether anything of this kind could be listed for the caller."""
        if self._is_disabled(backend):
            return False
        if endpoint := self.endpoint:
            catalog = self.catalog.by_backend.get(backend)
            if not (catalog and endpoint.may_serve(backend, catalog.backend.prefix, kind)):
                return False
            if endpoint.refusal(self.caller):
                return False
        return self.config.policies.offers(backend, kind, self.caller)

    def backends_offering(self, *kinds: Kind) -> list[BackendCatalog]:
        return [
            catalog
            for catalog in self.catalog.by_backend.values()
            if any(self.offers(catalog.name, kind) for kind in kinds) and catalog.backend.serves(self.caller)
        ]

    def decide_name(self, backend: Backend, kind: NamedKind, name: str) -> Decision:
        """What the policy would say of a name, for when the backend's list cannot be read."""
        own_name = self._own_name(backend, name)
        decision = self.config.policies.decide(backend.name, kind, own_name, self.caller)
        if endpoint := self.endpoint:
            decision = endpoint.narrowed(decision, self.caller, backend.name, kind, name)
        return self._unless_disabled(decision, backend.name, kind, own_name)

    def _own_name(self, backend: Backend, name: str) -> str:
        own_name, overrides = name.removeprefix(self.prefix_of(backend)), self.overrides(backend.name)
        return (overrides and overrides.own_name(backend.prefix + own_name)) or own_name

    def why_denied(self, backend: str, kind: Kind, own_name: str, decision: Decision) -> str:
        """For the audit line. It says which conditions the caller has failed."""
        policy, entry = self.config.policies.by_backend.get(backend), None
        if policy and kind == "resources":
            entry = next((each for each in policy.entries(kind) if decision.rule in each.rules), None)
        elif policy:
            entry = policy.names[kind].find(own_name)
        return why_denied(entry, decision, self.caller)

    def denial_of_unlisted(self, kind: NamedKind, name: str) -> tuple[str, Decision, str] | None:
        """Returns the backend, the decision and the reason, if a policy has an entry that refuses this name.

        A backend that offers the caller nothing is not asked for its list, so no list need have the name.
        """
        for catalog in self.backends(name, with_disabled=True):
            decision = self.decide_name(catalog.backend, kind, name)
            is_unasked = not self.offers(catalog.name, kind)
            if is_unasked and not decision.listed and decision is not DEFAULT_DENY:
                own_name = self._own_name(catalog.backend, name)
                return catalog.name, decision, self.why_denied(catalog.name, kind, own_name, decision)
        return None

    def overrides(self, backend: str) -> Overrides | None:
        """The names and descriptions that the policy gives to this backend's tools and prompts."""
        return self.config.policies.overrides.get(backend)

    def name_of(self, catalog: BackendCatalog, item: Item) -> str:
        """The name under which the caller knows a tool or a prompt."""
        name = self._prefixed_name(catalog.name, item)
        if not self.is_alone(catalog.name):
            return name
        return item.name if name == item.public else name.removeprefix(catalog.backend.prefix)

    def _prefixed_name(self, backend: str, item: Item) -> str:
        overrides = self.overrides(backend)
        return overrides.shown_name(item.public) if overrides else item.public

    def find(self, catalog: BackendCatalog, listing: Listing, name: str) -> Item | None:
        """The tool or prompt that the caller would know by this name, whatever the decision on it."""
        overrides = self.config.policies.overrides.get(catalog.name)
        if self.caller.endpoint != catalog.name:
            return overrides.find(listing.items, name) if overrides else listing.items.get(name)
        prefixed = public_name(catalog.backend.prefix, name)
        item = overrides.find(listing.items, prefixed) if overrides else listing.items.get(prefixed)
        return item if item and self.name_of(catalog, item) == name else None

    def definition_of(self, catalog: BackendCatalog, item: Item, decision: Decision) -> Json:
        """The tool or prompt as it is listed for the caller."""
        definition = decision.as_listed(item.listed) if decision.sets_arguments else item.listed
        if overrides := self.config.policies.overrides.get(catalog.name):
            definition = overrides.applied(item.name, definition)
        if self.caller.endpoint and self.is_alone(catalog.name):
            definition = definition | {"name": self.name_of(catalog, item)}
        return definition

    def decide_item(self, backend: str, kind: NamedKind, item: Item) -> Decision:
        """The policy's decision on a listed tool or prompt, unless the endpoint or the pins withhold it."""
        decision = self.config.policies.decide(backend, kind, item.name, self.caller)
        if self.caller.endpoint and (endpoint := self.endpoint):
            decision = endpoint.narrowed(
                decision, self.caller, backend, kind, self._prefixed_name(backend, item)
            )
        if not (decision.listed or decision.allowed):
            return decision
        if self.config.disabled and self._is_disabled(backend, kind, item.name):
            return DISABLED
        if item.pin_checked_at != self.config.version:
            self._check_pin(backend, kind, item)
        return decision if item.is_pinned else NOT_PINNED

    def _check_pin(self, backend: str, kind: NamedKind, item: Item) -> None:
        item.is_pinned = self.config.policies.pinned(backend, item.definition, kind)
        item.pin_checked_at = self.config.version
        if not item.is_pinned:
            report_withheld(
                backend, item.name, "unpinned", "it is new or changed; review it with `mcp-gateway pin`"
            )

    def decide_resource(self, uri: str) -> tuple[str, dict[str, Decision]]:
        """The URI to send on, and the decision of each backend that has the most specific pattern for it."""
        checked, decisions = self.config.policies.decide_resource(uri, self.caller, self.endpoint)
        if self.config.disabled:
            decisions = {
                name: self._unless_disabled(each, name, "resources", uri) for name, each in decisions.items()
            }
        return checked, decisions

    def decide_uri(self, backend: str, uri: str) -> Decision:
        """The decision on a URI that this backend has listed."""
        return self.decide_resource(uri)[1].get(backend, DEFAULT_DENY)

    def decide_template(self, backend: str, uri_template: str) -> Decision:
        decision = self.config.policies.decide_template(backend, uri_template, self.caller)
        decision = self._unless_disabled(decision, backend, "resources", uri_template)
        endpoint = self.endpoint
        if endpoint is None or not decision.listed:
            return decision
        if endpoint.refusal(self.caller) or not endpoint.serves_template(backend, uri_template):
            return DEFAULT_DENY
        return decision

    def shows_skill(self, backend: str, skill: Item) -> bool:
        lock = self.config.policies.lock
        if lock is None or lock.allows_skill(backend, skill.listed):
            return True
        report_withheld(
            backend, skill.name, "unpinned", "it is new or changed; review it with `mcp-gateway pin`"
        )
        return False

    def pinned_digests(self, backend: str, uri: str) -> frozenset[str]:
        """What the content of a skill's file must match, if it is pinned."""
        lock = self.config.policies.lock
        return lock.digests_of(backend, uri) if lock else frozenset()

    def shows_instructions(self, backend: str, instructions: str) -> bool:
        if hiding := invisible_text_in(instructions):
            report_withheld(backend, "instructions", "invisible", f"they hold {hiding}, which can hide text")
            return False
        if self.config.policies.pinned_instructions(backend, instructions):
            return True
        report_withheld(
            backend, "instructions", "unpinned", "they have changed; review them with `mcp-gateway pin`"
        )
        return False


class Views:
    """Makes the View of each request."""

    def __init__(self, config: LiveConfig, catalog: Catalog) -> None:
        self._config = config
        self._catalog = catalog

    def of(self, context: CallerContext) -> View:
        return View(self._config, self._catalog, context.caller)
