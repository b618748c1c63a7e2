"""Searches and sums up the history of all replicas."""

import asyncio
import functools
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from gateway.auth.tokens.people import People
from gateway.auth.tokens.revocations import Revocations
from gateway.base.files import read_or_create
from gateway.cluster.questions import ALONE, Answers, Replicas
from gateway.ops.errors import OperationError
from gateway.ops.operator import Operator
from gateway.ops.reports import (
    SETTLE_SECONDS,
    ActivityReport,
    ActivityRequest,
    AuditPage,
    AuditRequest,
    Totals,
    UsageReport,
    UsageRequest,
)
from gateway.ops.subjects import ListedTools, find_tools, visible_backends
from gateway.ops.users import resolve_user
from gateway.policy.live_config import LiveConfig
from gateway.telemetry.history import queries
from gateway.telemetry.history.counting import Counts, Tally, count_calls, sum_of
from gateway.telemetry.history.queries import CallGroup, Found, Search
from gateway.telemetry.history.segments import history_folder
from gateway.telemetry.reasons import in_words

Q = TypeVar("Q")
A = TypeVar("A")

MAX_LINES_ON_PAGE = 10_000
MAX_INTERVALS = 1000
MIN_STEP = 60
ANSWER_SECONDS = 20
FOLLOW_SECONDS = 5
FOLLOW_POLL_SECONDS = 0.5


class OwnRefusal(msgspec.Struct, frozen=True):
    """A refusal, as the person who got it may see it."""

    time: datetime
    tool: str
    client: str
    why: str


class _Count(msgspec.Struct, frozen=True):
    """The arguments of `count_calls`."""

    since: int
    step: int
    tenant: str | None
    backend: str | None


class _Group(msgspec.Struct, frozen=True):
    """The arguments of `queries.group_calls`."""

    since: float
    tenant: str | None


class _InFolder(msgspec.Struct, Generic[A], frozen=True):
    """A question or an answer, with the id of its sender's folder. Replicas may share one."""

    folder_id: str
    replica: str
    content: A | None


class History:
    """Each replica reads its own folder, in a thread."""

    def __init__(
        self,
        config: LiveConfig,
        people: People,
        listed_tools: ListedTools,
        replicas: Replicas,
        revocations: Revocations,
    ) -> None:
        self._config = config
        self._people = people
        self._revocations = revocations
        self._listed_tools = listed_tools
        self._replicas = replicas
        self._folder = history_folder(config.settings.data_dir)
        self._search = self._define("search", Search, Found, queries.search)
        self._count = self._define("tally_calls", _Count, Counts, _count)
        self._group = self._define("group_calls", _Group, tuple[list[CallGroup], bool], _group)
        self._one_at_a_time = asyncio.Lock()
        """Searches in parallel would finish no sooner, and would take the threads that calls need."""

    def _define(
        self, name: str, question_type: type[Q], answer_type: type[A], read: Callable[[Path, Q], A]
    ) -> Callable[[Q], Awaitable[Answers[A]]]:
        """Returns a function that runs `read` once on each folder."""

        async def answer_here(question: _InFolder[Q]) -> _InFolder[A]:
            own_name, content = self._replicas.own_name, None
            if question.content is not None and (
                question.replica == own_name or question.folder_id != self._folder_id
            ):
                async with self._one_at_a_time:
                    content = await asyncio.to_thread(read, self._folder, question.content)
            return _InFolder(self._folder_id, own_name, content)

        ask_replicas = self._replicas.define(
            name,
            _InFolder[question_type],  # type: ignore[valid-type]
            _InFolder[answer_type],  # type: ignore[valid-type]
            answer_here,
            ANSWER_SECONDS,
        )

        async def ask(question: Q) -> Answers[A]:
            try:
                answers, warnings = await ask_replicas(
                    _InFolder(self._folder_id, self._replicas.own_name, question)
                )
            except OSError as error:
                raise OperationError(
                    f"The history in {self._folder} cannot be read: {error.strerror}."
                ) from None
            by_folder: dict[str, A] = {}
            for each in answers:
                if each.content is not None:
                    by_folder.setdefault(each.folder_id, each.content)
            return Answers(list(by_folder.values()), warnings)

        return ask

    @functools.cached_property
    def _folder_id(self) -> str:
        if self._replicas.own_name == ALONE:
            return ""
        return read_or_create(self._folder / "id", lambda: secrets.token_hex(8).encode()).hex()

    def _earliest(self, since: float) -> float:
        """Files are deleted whole, so one may still hold lines that are past their age."""
        history = self._config.settings.history
        if history == "off":
            raise OperationError(
                "No history is kept, since the config says `history: off`. Search the audit log itself, or "
                "remove that line."
            )
        return max(since, time.time() - history.age)

    async def search(self, operator: Operator, request: AuditRequest) -> AuditPage:
        wanted, warnings = await self._wanted(operator, request)
        return await self._page(wanted, warnings)

    async def follow(self, operator: Operator, request: AuditRequest) -> AuditPage:
        """Waits a few seconds for lines after `since`. Ask again from the page's `until`."""
        wanted, _ = await self._wanted(operator, request)
        deadline = time.monotonic() + FOLLOW_SECONDS
        while True:
            await asyncio.sleep(FOLLOW_POLL_SECONDS)
            until = max(time.time() - SETTLE_SECONDS, wanted.since)
            page = await self._page(msgspec.structs.replace(wanted, before=until), [])
            if page.lines or time.monotonic() > deadline:
                return msgspec.structs.replace(page, until=until)

    async def _wanted(self, operator: Operator, request: AuditRequest) -> tuple[Search, list[str]]:
        tenant, user, warnings = await resolve_user(
            self._people, operator.confined(request.tenant), request.user
        )
        fields = {
            "tenant": tenant,
            "user": user,
            "backend": request.backend,
            "tool": None if request.tool is None else self._audited_name(operator, request.tool),
            "method": request.method,
            "outcome": request.outcome,
            "decision": "deny" if request.denied else None,
        }
        wanted = Search(
            fields={name: value for name, value in fields.items() if value is not None},
            text=request.text or "",
            since=self._earliest(request.since),
            before=request.before,
            limit=min(max(request.limit, 1), MAX_LINES_ON_PAGE),
        )
        return wanted, warnings

    def _audited_name(self, operator: Operator, name: str) -> str:
        settings, policies, tenant = self._config.settings, self._config.policies, operator.tenant
        listed = {
            each: self._listed_tools(each, tenant) for each in visible_backends(settings, policies, tenant)
        }
        names = sorted({tool.audited_name for tool in find_tools(settings, policies, listed, name)})
        if len(names) > 1:
            raise OperationError(f"Several backends have a tool {name!r}. Give one of: {', '.join(names)}")
        return names[0] if names else name

    async def _page(self, wanted: Search, warnings: list[str]) -> AuditPage:
        answers, missing = await self._search(wanted)
        lines = sorted(
            (line for found in answers for line in found.lines), key=queries.ended_at, reverse=True
        )
        # Past the last line of a folder that has more, that folder's next lines would be skipped.
        complete_to = max(
            (queries.ended_at(found.lines[-1]) for found in answers if found.has_more), default=0
        )
        page = [line for line in lines if queries.ended_at(line) >= complete_to][: wanted.limit]
        older = queries.ended_at(page[-1]) if complete_to or len(page) < len(lines) else None
        return AuditPage(lines=page, older=older, user=wanted.fields.get("user"), warnings=warnings + missing)

    async def own_refusals(self, tenant: str, user: str, limit: int = 20) -> list[OwnRefusal]:
        """Returns nothing that the person could not have learnt from the refusals themselves."""
        if self._config.settings.history == "off":
            return []
        fields = {"tenant": tenant, "user": user, "decision": "deny"}
        page = await self._page(Search(fields=fields, since=self._earliest(0), limit=limit), [])
        refusals = []
        for line in page.lines:
            # Telling these apart would show that a hidden tool exists.
            is_hidden = line.outcome in ("policy", "unknown_name", "disabled")
            why = "It does not exist, or is not offered to you." if is_hidden else in_words(line.outcome)
            refusals.append(OwnRefusal(line.time, line.tool, line.client, why))
        return refusals

    async def activity(self, operator: Operator, request: ActivityRequest) -> ActivityReport:
        step = request.step
        if step < MIN_STEP or not 0 < request.seconds <= step * MAX_INTERVALS:
            raise OperationError(f"Ask for up to {MAX_INTERVALS} intervals, of {MIN_STEP} seconds or more.")
        count = math.ceil(request.seconds / step)
        start = (int(time.time()) // step - count + 1) * step
        answers, warnings = await self._count(
            _Count(start, step, operator.confined(request.tenant), request.backend)
        )
        intervals, backends = defaultdict[int, Tally](Tally), defaultdict[str, Tally](Tally)
        for counts in answers:
            for began, tally in counts.by_interval.items():
                intervals[began].add(tally)
            for backend, tally in counts.by_backend.items():
                backends[backend].add(tally)
        total = sum_of(backends.values())
        return ActivityReport(
            start=start,
            step=step,
            intervals=[_totals(intervals[start + step * number]) for number in range(count)],
            total=_totals(total),
            by_backend={name: _totals(tally) for name, tally in backends.items() if name},
            refusals=dict(Counter(total.refusals).most_common()),
            warnings=warnings,
        )

    async def usage(self, operator: Operator, request: UsageRequest) -> UsageReport:
        settings, policies, tenant = self._config.settings, self._config.policies, operator.tenant
        tools = {
            backend: sorted({tool["name"] for tool in listed})
            for backend in visible_backends(settings, policies, tenant)
            if (listed := self._listed_tools(backend, tenant)) is not None
        }
        people = await self._people.everyone(tenant)
        is_revoked = self._revocations.table.covers_user
        revoked = [(each.tenant, each.user) for each in people if is_revoked(each.tenant, each.user)]
        try:
            answers, warnings = await self._group(_Group(self._earliest(request.since), tenant))
        except OperationError as error:
            return UsageReport(people=people, revoked=revoked, tools=tools, warnings=list(error.lines))
        if any(is_cut for _, is_cut in answers):
            warnings.append("There were too many distinct calls, so the older ones were left out.")
        calls = [call for groups, _ in answers for call in groups]
        return UsageReport(people=people, revoked=revoked, tools=tools, calls=calls, warnings=warnings)


def _count(folder: Path, asked: _Count) -> Counts:
    return count_calls(folder, asked.since, asked.step, asked.tenant, asked.backend)


def _group(folder: Path, asked: _Group) -> tuple[list[CallGroup], bool]:
    return queries.group_calls(folder, asked.since, asked.tenant)


def _totals(tally: Tally) -> Totals:
    refused = sum(tally.refusals.values())
    return Totals(
        calls=refused + sum(tally.durations.values()),
        refused=refused,
        failed=tally.failed,
        median_ms=tally.percentile(0.5),
        p95_ms=tally.percentile(0.95),
    )
