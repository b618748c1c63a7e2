"""The instances of one backend: started on demand, capped, and stopped when idle."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from gateway.backends.adapter import Adapter
from gateway.backends.call import SPARE, Call, Owner
from gateway.backends.eras import Connector
from gateway.backends.instance import Instance
from gateway.backends.parking import Parking
from gateway.backends.transport import NotSent, backend_down
from gateway.backends.wiring import Wiring
from gateway.base.backoff import back_off
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.base.tasks import spawn
from gateway.config.settings import Settings
from gateway.config.template import MissingSecret
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.messages import Json
from gateway.telemetry.metrics import INSTANCE_ENDS, INSTANCES

log = logging.getLogger(__name__)

MAX_CHILDREN = 100
MAX_HTTP_INSTANCES = 20_000
FAILURE_MEMORY_SECONDS = 300


class Observer(Protocol):
    def changed(self, owner: Owner, change: str) -> None:
        """`change` is the list that an instance says has changed, or "used" (once), or "stopped"."""

    def to_session(self, session: str, message: Json) -> None: ...

    def redact(self, caller: Principal) -> Callable[[str], str]: ...


class Backend:
    def __init__(self, name: str, settings: Settings, parking: Parking, observer: Observer) -> None:
        self.name = name
        self.settings = own = settings.backends[name]
        self.tells_users_apart = (
            own.catalog == "user" or "user" in own.names or bool(own.auth and own.auth.per_user)
        )
        self._observer = observer
        self.wiring = Wiring(name, settings, observer.redact)
        self._connector = Connector(own, self.wiring.transport, parking, observer.to_session)
        self._capacity = own.max_instances or (MAX_CHILDREN if own.command else MAX_HTTP_INSTANCES)
        self._adoptable = "data" not in own.names
        self._current: dict[Owner, Instance] = {}
        self._all: set[Instance] = set()
        """Outdated ones too, until their calls have ended."""
        self._stopping: dict[asyncio.Task[None], Owner] = {}
        self._failures: Cache[Owner, tuple[int, float]] = Cache(MAX_HTTP_INSTANCES)
        self._closed = False
        self._reaper = spawn(self._reap())

    @property
    def stateless(self) -> bool:
        """Whether an instance holds nothing that a call could leave behind."""
        return self._connector.era == "modern" and self.settings.url is not None

    def owner_of(self, caller: Principal, session: str) -> Owner:
        isolation = self.settings.isolation
        if isolation == "shared":
            return _EVERYONE
        if isolation == "tenant" or (self.stateless and not self.tells_users_apart):
            return Owner(caller.tenant)
        return Owner(
            caller.tenant, caller.user, session if isolation == "session" and not self.stateless else ""
        )

    def lister_of(self, caller: Principal) -> Owner:
        """The instance whose lists are this caller's, for as long as their own has reported no change."""
        owner = self.owner_of(caller, "")
        return Owner(caller.tenant, "", SPARE) if owner.user and not self.tells_users_apart else owner

    def is_running(self, owner: Owner) -> bool:
        return owner in self._current

    def owners(self) -> set[Owner]:
        """Of every instance, until it has ended."""
        return {instance.owner for instance in self._all} | set(self._stopping.values())

    async def learn_era(self, call: Call) -> None:
        """Of an HTTP backend, for whoever must know whether it is stateless before calling it."""
        if self.settings.url and self._connector.era == "auto":
            probe = call.then("server/discover", {})
            probe.owner = Owner(call.caller.tenant, call.caller.user, SPARE)
            await self.call(probe)
            if instance := self._current.get(probe.owner):
                self._retire(instance)

    async def call(self, call: Call, resend: bool = True) -> Json:
        instance = self._current.get(call.owner) or self._provide(call)
        instance.requests += 1
        try:
            adapter = instance.adapter or await instance.started()
            if call.method == "server/discover":
                return adapter.describe()
            if instance.used or call.method.endswith("/list") or call.params.get("notifications") == {}:
                return await adapter.call(call)
            instance.used = True
            self._observer.changed(instance.owner, "used")
            result = await adapter.call(call)
            self._failures.discard(instance.owner)
            return result
        except NotSent:
            if not resend or "requestState" in call.params:
                raise
            # A backend that has restarted has forgotten the spare's session too.
            if spare := self._idle_spare(call.owner.tenant):
                self._retire(spare)
        finally:
            instance.requests -= 1
            instance.last_used = time.monotonic()
        return await self.call(call, resend=False)

    def _idle_spare(self, tenant: str) -> Instance | None:
        spare = self._current.get(Owner(tenant, "", SPARE))
        return spare if spare and not spare.busy else None

    def _provide(self, call: Call) -> Instance:
        owner = call.owner
        if self._closed:
            raise backend_down("it was removed, or the gateway is stopping")
        spare = self._idle_spare(owner.tenant) if owner.user and self._adoptable else None
        if spare and spare.adapter:
            self._current[owner] = self._current.pop(spare.owner)
            spare.owner = spare.adapter.owner = owner
            return spare
        failures, failed_at = self._failures.get(owner) or (0, 0)
        wait = failed_at + back_off(max(0, failures - 1)) - time.monotonic()
        if wait > 1:
            raise backend_down(f"it has failed {failures} times in a row; the next try is in {wait:.0f} s")
        if len(self._all) >= self._capacity:
            self._evict()
        instance = self._current[owner] = Instance(owner)
        self._all.add(instance)
        INSTANCES.labels(self.name).inc()
        instance.start(self._start(instance, call.then("", {}), wait))
        return instance

    def _evict(self) -> None:
        """From the tenant that has the most, so that one with many users pushes out its own."""
        idle = [instance for instance in self._all if not instance.busy]
        if not idle:
            raise Failure("instances", "Every instance of the backend is busy. Try again later.")
        held = Counter(instance.owner.tenant for instance in self._all)
        self._stop(min(idle, key=lambda each: (-held[each.owner.tenant], each.last_used)), "evicted")

    async def _start(self, instance: Instance, call: Call, wait: float) -> Adapter | Failure:
        was_stateless = self.stateless
        try:
            await asyncio.sleep(max(wait, 0))
            async with asyncio.timeout(self.settings.start_timeout):
                # A child that is on its way out may still hold the data folder, and counts against the cap.
                if self._stopping and self.settings.command:
                    await asyncio.wait([*self._stopping])
                adapter = await self._connector.connect(call)
            owner = instance.owner
            if self.settings.one_user and not (self.stateless or owner.user or owner.is_spare):
                # Those who wait for it expected no session, and must not share one.
                spawn(adapter.peer.close())
                raise backend_down("it has changed its era")
        except Failure as error:
            failure = error if error.reason == "backend_auth" else backend_down(error.detail or error.message)
        except RpcError as error:
            failure = backend_down(
                f"it refused to begin: {self._observer.redact(call.caller)(error.message)[:200]!r}"
            )
        except MissingSecret as missing:
            failure = backend_down(str(missing))
        except TimeoutError:
            failure = backend_down(f"it did not start within {self.settings.start_timeout:g} s")
        else:
            instance.adapter, adapter.owner = adapter, instance.owner
            adapter.on_change = lambda kind: self._changed(instance, kind)
            adapter.peer.on_outdated = lambda: self._retire(instance)
            adapter.peer.on_closed = lambda failure: self._died(instance, failure)
            if adapter.peer.failure:
                self._died(instance, adapter.peer.failure)
            elif self.stateless != was_stateless and instance.owner != self.owner_of(call.caller, ""):
                adapter.peer.outdated()  # Now that the era is known, instances are shared differently.
            return adapter
        asyncio.get_running_loop().call_soon(self._died, instance, failure)
        return failure

    def _changed(self, instance: Instance, kind: str) -> None:
        if self._current.get(instance.owner) is instance:
            self._observer.changed(instance.owner, kind)

    def _died(self, instance: Instance, failure: Failure) -> None:
        if instance in self._all:
            log.warning("backend %s: %s", self.name, failure.detail or failure.message)
            # An HTTP backend costs nothing to try, and should be seen the moment it is back.
            if self.settings.command:
                failures, _ = self._failures.get(instance.owner) or (0, 0)
                self._failures.put(instance.owner, (failures + 1, time.monotonic()), FAILURE_MEMORY_SECONDS)
            self._stop(instance, "failed")

    def _retire(self, instance: Instance) -> None:
        """It gets no new calls."""
        if self._current.get(instance.owner) is instance:
            del self._current[instance.owner]
            self._observer.changed(instance.owner, "stopped")

    def _stop(self, instance: Instance, cause: str) -> None:
        self._retire(instance)
        self._all.discard(instance)
        INSTANCES.labels(self.name).dec()
        INSTANCE_ENDS.labels(self.name, cause).inc()
        stopping = spawn(instance.stop())
        self._stopping[stopping] = instance.owner
        stopping.add_done_callback(self._stopping.pop)

    def stop_where(self, matches: Callable[[Owner], bool], cause: str) -> None:
        for instance in [instance for instance in self._all if matches(instance.owner)]:
            self._stop(instance, cause)

    async def _reap(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.settings.idle / 2))
            idle_since = time.monotonic() - self.settings.idle
            for instance in list(self._all):
                outdated = self._current.get(instance.owner) is not instance
                if (outdated or instance.last_used < idle_since) and not instance.busy:
                    self._stop(instance, "outdated" if outdated else "idle")

    def _end_subscriptions(self) -> None:
        for instance in self._all:
            if instance.adapter:
                instance.adapter.peer.interrupted()

    async def close(self, grace: float = 0, linger: float = 0) -> None:
        """Calls may still arrive for `linger` seconds, and have `grace` seconds to finish."""
        deadline = time.monotonic() + grace
        try:
            self._end_subscriptions()
            await asyncio.sleep(linger)
            while time.monotonic() < deadline and self._all:
                self._end_subscriptions()
                for instance in [instance for instance in self._all if not instance.busy]:
                    self._stop(instance, "closed")
                await asyncio.sleep(0.05 if self._all else 0)
        finally:
            self._closed = True
            self._reaper.cancel()
            self.stop_where(lambda owner: True, "closed")
            if self._stopping:
                await asyncio.wait([*self._stopping])
            await self.wiring.close()


_EVERYONE = Owner()
