"""Marks users by what they receive, and says which marks they have."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gateway.base.principal import Principal
from gateway.base.tasks import supervise
from gateway.catalog.routing import Target
from gateway.cluster.store import Store, StoreDown
from gateway.config.flows import FlowSettings
from gateway.pipeline.flows.records import FlowUpdate, user_key
from gateway.pipeline.flows.store import CHECK_SECONDS, SWEEP_SECONDS, MarkStore
from gateway.policy.flows import NO_MARKS, Marks, flow_of, flows_for, longest_memory
from gateway.policy.labels import Labels
from gateway.policy.live_config import LiveConfig


class CurrentMarks(NamedTuple):
    """A user's marks at one moment."""

    marks: Marks
    ends: float
    """When they end if the user makes no more calls, in seconds since the epoch. 0 if that is not known."""


class FlowTracker:
    """Use it only while `is_on`. Otherwise no rule could apply, and a call must not pay for marks."""

    def __init__(self, config: LiveConfig, store: Store) -> None:
        self.is_on = config.policies.has_flow_rules
        self._config = config
        self._marks = MarkStore(config.settings, store)
        self._upkeep: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        if self.is_on:
            await self._marks.catch_up()
        self.follow_reload()

    def follow_reload(self) -> None:
        self.is_on = self._config.policies.has_flow_rules
        if self.is_on and not self._upkeep:
            self._upkeep = [supervise("flow_marks", self._catch_up), supervise("flow_sweep", self._sweep)]

    async def close(self) -> None:
        for task in self._upkeep:
            task.cancel()
        if self._upkeep:
            await self._marks.catch_up()

    def settings_for(self, caller: Principal) -> FlowSettings:
        return flows_for(self._config.settings, caller)

    async def note_call(self, caller: Principal) -> None:
        """Any call shows that the conversation goes on, so `memory` starts again."""
        await self._marks.add(_key(caller), self._activity(caller, None, time.time()))

    async def mark(self, caller: Principal, target: Target | None, began: float | None = None) -> None:
        """Await it before the caller gets anything from the target. `began` is when the call was sent.

        With no target, nothing new was received, and the marks that were live at `began` are renewed.
        """
        await self._marks.add(_key(caller), self._activity(caller, target, began or time.time()))

    async def mark_by_list(self, caller: Principal, backend: str, labels: Labels) -> None:
        """Await it before the caller gets a list that names a resource with these labels."""
        now = time.time()
        marks = Marks.caused_by(labels, backend, "", now)
        await self._marks.add(_key(caller), replace(self._activity(caller, None, now), marks=marks))

    def is_marked_by(self, caller: Principal, target: Target) -> bool:
        """Whether it is known at once that `mark` would have nothing to do."""
        return self._marks.is_stored(_key(caller), self._activity(caller, target, time.time()))

    def _activity(self, caller: Principal, target: Target | None, began: float) -> FlowUpdate:
        now, marks = time.time(), NO_MARKS
        if target:
            name = target.name if target.item else ""
            marks = Marks.caused_by(target.decision.labels, target.backend.name, name, now)
        return FlowUpdate(began=began, keep_until=now + self.settings_for(caller).memory, marks=marks)

    async def current(self, caller: Principal) -> CurrentMarks:
        return CurrentMarks(*await self._marks.read(_key(caller), self.settings_for(caller).memory))

    async def refuse_if_covered(self, caller: Principal, target: Target) -> None:
        """For a request in which nobody can be asked, such as a subscription. Raises Failure."""
        if not target.decision.labels.is_risky or self.settings_for(caller).action == "log":
            return
        if flow := flow_of(target.decision, caller, {}, (await self.current(caller)).marks):
            raise flow.refusal()

    async def clear(self, tenant: str, user: str) -> None:
        """Only for a person who has just signed in, or an operator. Raises StoreDown."""
        await self._marks.clear(user_key(tenant, user), longest_memory(self._config.settings, tenant))

    async def _catch_up(self) -> None:
        await self._marks.catch_up()
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            if self._marks.must_catch_up:
                await self._marks.catch_up()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            settings = self._config.settings
            # A record outlasts its marks, since a call that began while they were live brings them back.
            spans: list[float] = [settings.flows.memory, settings.limits.max_timeout]
            for tenant in settings.tenants:
                spans += [longest_memory(settings, tenant), self._config.limits_of(tenant).max_timeout]
            with suppress(StoreDown):
                await self._marks.sweep(ended_before=time.time() - max(spans))


def _key(caller: Principal) -> str:
    return user_key(caller.tenant, caller.user)
