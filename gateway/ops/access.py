"""Who may use what: by grant, by person, by group or by tool."""

from collections.abc import AsyncIterator, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from gateway.auth.tokens.people import People, Person
from gateway.auth.tokens.revocations import Revocations
from gateway.base.principal import Principal
from gateway.config.conditions import Conditions
from gateway.ops.errors import OperationError
from gateway.ops.operator import Operator
from gateway.ops.pin import definition_changes
from gateway.ops.reports import (
    AccessReport,
    AccessRequest,
    AccessRow,
    AccessVerdict,
    BackendRequest,
    BackendTools,
    ItemState,
    PeopleList,
    PeopleRequest,
    ToolRow,
)
from gateway.ops.subjects import ListedTools, Subject, choose_backends, find_tools, is_offered_to, subjects_of
from gateway.ops.text import csv_text
from gateway.ops.users import find_person, last_known_caller
from gateway.policy.decision import CONDITIONS, INHERITED_KEYS, Decision, Grant
from gateway.policy.entries import Entry
from gateway.policy.live_config import LiveConfig
from gateway.policy.wording import is_for_tenant, who_meets
from gateway.protocol.messages import Json
from gateway.workers.pacing import paced

T = TypeVar("T")

MAX_PEOPLE_ON_PAGE = 1000
RESTRICTIONS = [key for key in INHERITED_KEYS if key not in (*CONDITIONS, "step_up")]
"""The keys of a grant that say how a call is made, and not who may make it."""

_PLAIN = Grant()


@dataclass
class AccessReader:
    """Answers from the policies in force. It starts no backend."""

    config: LiveConfig
    records: People
    listed_tools: ListedTools
    revocations: Revocations

    async def table(self, operator: Operator, request: AccessRequest) -> AccessReport:
        """With a user, the rows are that person's. With a tool, there are rows for grants and for people."""
        if sum(given is not None for given in (request.user, request.group, request.tool)) > 1:
            raise OperationError("Give only one of a user, a group and a tool.")
        tenant, person = operator.confined(request.tenant), None
        people: list[Person] = []
        if request.user is not None:
            person = await find_person(self.records, tenant, request.user)
            if person is None:
                raise OperationError(
                    f"No user with the id or name {request.user!r} has called the gateway, so their groups "
                    "are not known. Ask about a group instead."
                )
            tenant, people = person.tenant, [person]
        elif request.tool is not None:
            people = sorted(await self.records.everyone(tenant), key=lambda each: (each.tenant, each.user))
        own_users = await self._own_users(operator)
        settings, policies = self.config.settings, self.config.policies
        backends = choose_backends(settings, policies, operator.tenant, request.backend)
        listed = {backend: self.listed_tools(backend, tenant) for backend in backends}
        subjects: Iterable[Subject]
        if request.tool is None:
            subjects = (
                each for name in backends for each in subjects_of(settings, policies, name, listed[name])
            )
        else:
            subjects = find_tools(settings, policies, listed, request.tool)
            if not any(operator.tenant is None or is_offered_to(each.entry, tenant) for each in subjects):
                raise OperationError(f"No backend is known to have a tool {request.tool!r}.")
        definitions = {backend: _by_name(tools) for backend, tools in listed.items()}
        rows: list[AccessRow] = []
        by_entry: dict[Entry | None, list[AccessRow]] = {}  # One pattern may cover thousands of tools.
        async for subject in _paced(operator, subjects):
            if subject.entry not in by_entry:
                grants = _grants(subject, tenant, request.group, own_users) if person is None else ()
                by_entry[subject.entry] = [_row(subject, decision, who) for decision, who in grants]
                by_entry[subject.entry] += await _rows_of_people(operator, subject, people)
            state = self._state(subject, definitions[subject.backend], tenant)
            for row in by_entry[subject.entry]:
                own_state = self._state_for_person(subject, row) if row.user else None
                rows.append(msgspec.structs.replace(row, tool=subject.shown_name, state=own_state or state))
        return AccessReport(rows=rows, person=person, warnings=_doubts_about(people))

    def _state_for_person(self, subject: Subject, row: AccessRow) -> ItemState | None:
        """Returns what keeps this person from a tool that others may be able to use."""
        if self.revocations.table.covers_user(row.tenant, row.user):
            return "revoked"
        return "disabled" if self._is_disabled(subject, row.tenant) else None

    async def people(self, operator: Operator, request: PeopleRequest) -> PeopleList:
        text = request.text.casefold()
        matching = [
            person
            for person in await self.records.everyone(operator.confined(request.tenant))
            if any(text in each.casefold() for each in (person.user, person.name, *(person.groups or ())))
        ]
        matching.sort(key=lambda person: person.last_call, reverse=True)
        start = max(request.offset, 0)
        page = matching[start : start + min(request.limit, MAX_PEOPLE_ON_PAGE)]
        return PeopleList(people=page, total=len(matching))

    async def tools(self, operator: Operator, request: BackendRequest) -> BackendTools:
        """The operator of one tenant sees only the tools that the policy could allow to that tenant."""
        own_users, tenant = await self._own_users(operator), operator.tenant
        settings, policies = self.config.settings, self.config.policies
        (backend,) = choose_backends(settings, policies, tenant, request.backend)
        tools = self.listed_tools(backend, tenant)
        live, pinned = _by_name(tools), _by_name(policies.pinned_definitions(backend, "tools")) or {}
        rows = []
        async for subject in _paced(operator, subjects_of(settings, policies, backend, tools)):
            if subject.kind != "tools" or not (tenant is None or is_offered_to(subject.entry, tenant)):
                continue
            state = self._state(subject, live, tenant)
            now, before = (live or {}).get(subject.own_name, []), pinned.get(subject.own_name, [])
            changes = definition_changes(before, now) if state in ("pin_changed", "not_pinned") else []
            rows.append(
                ToolRow(
                    name=subject.shown_name,
                    own_name=subject.own_name,
                    description=str((now or before or [{}])[0].get("description") or ""),
                    state=state,
                    allowed_to=[who for _, who in _grants(subject, tenant, None, own_users)],
                    pin_difference=[f"{line.sign} {line.text}" for line in changes],
                )
            )
        is_pinned = policies.must_be_pinned(backend, "tools")
        return BackendTools(tools=rows, is_pinned=is_pinned, is_listed=tools is not None)

    async def _own_users(self, operator: Operator) -> set[str] | None:
        if operator.tenant is None:
            return None
        return {person.user for person in await self.records.everyone(operator.tenant)}

    def _is_disabled(self, subject: Subject, tenant: str | None) -> bool:
        tool = subject.own_name if subject.kind == "tools" else None
        return bool(self.config.disabled and self.config.disabled.covers(subject.backend, tool, tenant))

    def _state(self, subject: Subject, live: dict[str, list[Json]] | None, tenant: str | None) -> ItemState:
        policies, backend, name = self.config.policies, subject.backend, subject.own_name
        if self._is_disabled(subject, tenant):
            return "disabled"
        if subject.kind != "tools" or live is None:
            return "served"
        if name not in live:
            return "not_listed"
        if all(policies.pinned(backend, definition) for definition in live[name]):
            return "served"
        was_pinned = any(each.get("name") == name for each in policies.pinned_definitions(backend, "tools"))
        return "pin_changed" if was_pinned else "not_pinned"


def _paced(operator: Operator, items: Iterable[T]) -> AsyncIterator[T]:
    return paced(Principal(tenant=operator.tenant or "", user=operator.name), items)


async def _rows_of_people(operator: Operator, subject: Subject, people: list[Person]) -> list[AccessRow]:
    if subject.entry is None:
        return []
    rows = []
    async for person in _paced(operator, people):
        decision = subject.entry.decide(last_known_caller(person))
        if decision.listed:
            row = _row(subject, decision, person.name or person.user)
            rows.append(msgspec.structs.replace(row, tenant=person.tenant, user=person.user))
    return rows


def _by_name(tools: list[Json] | None) -> dict[str, list[Json]] | None:
    """Tenants may be listed different definitions of one tool."""
    if tools is None:
        return None
    definitions: dict[str, list[Json]] = {}
    for tool in tools:
        definitions.setdefault(str(tool.get("name")), []).append(tool)
    return definitions


def _grants(
    subject: Subject, tenant: str | None, group: str | None, own_users: Container[str] | None
) -> Iterator[tuple[Decision, str]]:
    """Yields each grant that could apply in the tenant and to a member of the group, with who it is for."""
    if subject.entry is None:
        return
    defaults = [subject.entry.default_conditions] if subject.entry.default_conditions else []
    for decision in subject.entry.decisions:
        sets = [*defaults, decision.grant]
        if all(is_for_tenant(each, tenant) for each in sets) and (
            group is None or _is_for_group(sets, group)
        ):
            yield decision, who_meets(sets, own_users)


def _is_for_group(sets: list[Conditions], group: str) -> bool:
    """Whether the conditions name the group, or are for everyone in it who meets the rest of them."""
    if any(each.unless and group in (each.unless.groups or ()) for each in sets):
        return False
    if any(group in (each.groups or ()) for each in sets):
        return sets[-1].groups is None or group in sets[-1].groups
    return all(each.groups is None and each.users is None for each in sets)


def verdict_of(decision: Decision) -> AccessVerdict:
    """For a decision that lists the tool."""
    if decision.missing_scopes:
        return "step_up"
    if decision.grant.approve:
        return "approve"
    return "confirm" if decision.grant.confirm else "allow"


def _row(subject: Subject, decision: Decision, who: str) -> AccessRow:
    restrictions = [key for key in RESTRICTIONS if getattr(decision.grant, key) != getattr(_PLAIN, key)]
    if decision.shared_rules and "arguments" not in restrictions:
        restrictions.insert(0, "arguments")
    return AccessRow(
        backend=subject.backend,
        kind=subject.kind,
        tool=subject.shown_name,
        who=who,
        verdict=verdict_of(decision),
        state="served",
        restrictions=restrictions,
        rule=decision.rule,
    )


def _doubts_about(people: Iterable[Person]) -> list[str]:
    count = sum(person.groups is None or person.scopes is None for person in people)
    if not count:
        return []
    return [
        f"The groups of {count} of these people are not known, so they may have more access than is shown."
    ]


def access_csv(rows: list[AccessRow]) -> str:
    header = AccessRow.__struct_fields__
    cells = (
        [" ".join(value) if isinstance(value, list) else value for value in msgspec.structs.astuple(row)]
        for row in rows
    )
    return csv_text(header, cells)
