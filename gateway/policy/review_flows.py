"""What `check` says about flow labels: who could be made to leak data, and which tools have no label."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from gateway.config.conditions import Conditions
from gateway.config.flows import FlowAction
from gateway.config.settings import Settings
from gateway.policy.endpoints import Endpoint, endpoints_of
from gateway.policy.entries import Entry
from gateway.policy.labels import LABEL_KEYS
from gateway.policy.policies import Policies
from gateway.policy.review import Finding
from gateway.policy.review_endpoints import EndpointReview
from gateway.protocol.messages import LIST_KINDS

_THREE = ("untrusted", "private", "outbound")


class Exposure(msgspec.Struct, frozen=True):
    """Callers whose model could read an attacker's text, read private data, and send that data out."""

    who: str
    """Such as `the group staff` or `the endpoint support`."""
    untrusted: str
    """An example of each, as `NAME on BACKEND`."""
    private: str
    outbound: str


class FlowReview(msgspec.Struct, frozen=True):
    """It is empty while no policy has a label."""

    exposures: list[Exposure] = []
    unlabelled: dict[str, list[str]] = {}
    """For each backend, the allowed tools with no label. They are patterns where its list is not known."""


class _Offer(NamedTuple):
    """One grant of a labelled entry."""

    example: str
    conditions: tuple[Conditions, ...]

    def is_open_to(self, group: str | None) -> bool:
        """Whether a member of this one group, or with None of no group, may get it."""
        return all(
            (each.groups is None or group in each.groups)
            and not (each.unless and group in (each.unless.groups or ()))
            for each in self.conditions
        )

    def is_open_in(self, tenant: str | None) -> bool:
        """None stands for a tenant that no grant names."""
        return all(each.tenants is None or tenant in each.tenants for each in self.conditions)


def review_flows(
    settings: Settings, policies: Policies, endpoint_review: EndpointReview, tools: Mapping[str, list[str]]
) -> FlowReview:
    """`tools` has the own names of the tools of each backend that has been asked."""
    entries = [
        (backend, entry)
        for backend, policy in policies.by_backend.items()
        for kind in LIST_KINDS
        for entry in policy.entries(kind)
    ]
    if not any(_has_label(entry) for _, entry in entries):
        return FlowReview()
    exposures = list(_exposed_groups(_offers(policies, entries)))
    if exposures:
        for name, endpoint in endpoints_of(settings).items():
            offers = _offers(policies, endpoint_review.entries_of(endpoint.settings), endpoint)
            if exposure := next(_exposed_groups(offers), None):
                exposures.append(msgspec.structs.replace(exposure, who=f"the endpoint {name}"))
    unlabelled = {backend: _unlabelled(policies, backend, tools) for backend in policies.by_backend}
    return FlowReview(exposures, {str(backend): names for backend, names in unlabelled.items() if names})


def flow_warnings(settings: Settings) -> Iterator[Finding]:
    actions: list[FlowAction | None] = [settings.flows.action]
    for tenant in settings.tenants.values():
        actions += [each.flows.action for each in tenant.groups.values()]
        actions.append(tenant.flows.action)
    if "browser" in actions and not settings.has_login:
        text = (
            "flows: `action: browser` refuses every call that a rule covers, since no issuer has `login`; "
            "add that, or choose another action"
        )
        yield Finding("warning", str(settings.file), text)


def _has_label(entry: Entry) -> bool:
    return any(not grant.written.isdisjoint(LABEL_KEYS) for grant in entry.grants)


def _unlabelled(policies: Policies, backend: str, tools: Mapping[str, list[str]]) -> list[str]:
    table = policies.by_backend[backend].names["tools"]
    pinned = [definition["name"] for definition in policies.pinned_definitions(backend, "tools")]
    entries: dict[str, Entry | None] = {str(entry.key): entry for entry in table.entries}
    if names := tools.get(backend, pinned):
        entries = {name: table.find(name) for name in names}
    return [name for name, entry in entries.items() if entry and entry.grants and not _has_label(entry)]


def _offers(
    policies: Policies, entries: Iterable[tuple[str, Entry]], endpoint: Endpoint | None = None
) -> dict[str, list[_Offer]]:
    """Returns the offers of each of the three labels. Of those to the same callers, one is enough."""
    offers: dict[str, dict[object, _Offer]] = {label: {} for label in _THREE}
    for backend, entry in entries:
        shared = (policies.by_backend[backend].document.defaults, endpoint.settings if endpoint else None)
        for grant in entry.grants:
            conditions: tuple[Conditions, ...] = (grant, *(each for each in shared if each is not None))
            callers = tuple(
                (each.groups, each.tenants, each.unless and each.unless.groups) for each in conditions
            )
            for label in _THREE:
                if getattr(entry.labels, label):
                    offers[label].setdefault(callers, _Offer(f"{entry.key} on {backend}", conditions))
    return {label: list(by_callers.values()) for label, by_callers in offers.items()}


def _exposed_groups(offers: dict[str, list[_Offer]]) -> Iterator[Exposure]:
    if not all(offers.values()):
        return
    if examples := _all_three(offers, None):
        yield Exposure("a caller with no group", *examples)
    conditions = (each for offered in offers.values() for offer in offered for each in offer.conditions)
    for group in sorted({str(group) for each in conditions for group in each.groups or ()}):
        if examples := _all_three(offers, group):
            yield Exposure(f"the group {group}", *examples)


def _all_three(offers: dict[str, list[_Offer]], group: str | None) -> list[str] | None:
    """Returns an example of each label, if the group's members in some one tenant may get all three."""
    open_offers = [[offer for offer in offers[label] if offer.is_open_to(group)] for label in _THREE]
    conditions = (each for offered in open_offers for offer in offered for each in offer.conditions)
    for tenant in [None, *sorted({tenant for each in conditions for tenant in each.tenants or ()})]:
        examples = [
            [offer.example for offer in offered if offer.is_open_in(tenant)] for offered in open_offers
        ]
        if all(examples):
            return [each[0] for each in examples]
    return None
