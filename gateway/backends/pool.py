"""The instances of one backend: started on demand, capped, and stopped when idle."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gateway.backends.adapter import Adapter
from gateway.backends.call import ABANDON, Call
from gateway.backends.capacity import Capacity
from gateway.backends.concurrency import acquire_backend_slot, check_parked_calls
from gateway.backends.era_memory import EraMemory
from gateway.backends.eras import Connector
from gateway.backends.eviction import Newcomer, least_needed_idle, plan_evictions
from gateway.backends.instance import Activity, Instance
from gateway.backends.legacy.parking import Parking
from gateway.backends.liveness import is_frozen
from gateway.backends.measuring import ASSUMED_USAGE, measure_some, typical_usage
from gateway.backends.restart_file import RestartFile
from gateway.backends.restarts import Restarts
from gateway.backends.secrets import BackendSecrets
from gateway.backends.sharing import Sharing
from gateway.backends.starts import LatestStart
from gateway.backends.startup import start_within
from gateway.backends.transports.factory import TransportFactory
from gateway.backends.transports.interface import NotSent, backend_down, internal_failure
from gateway.base.backoff import back_off
from gateway.base.cache import Cache
from gateway.base.instance_key import SPARE, InstanceKey
from gateway.base.principal import Principal
from gateway.base.tasks import spawn, supervise
from gateway.cluster.messages import SessionNotification
from gateway.cluster.store import Store
from gateway.config.backends import BackendSettings
from gateway.config.settings import Settings
from gateway.protocol.errors import Failure
from gateway.protocol.messages import LISTEN, TASK_METHODS, Json
from gateway.protocol.skills import GET_SKILL, READ_DIRECTORY
from gateway.sandbox.plans import runs_containers
from gateway.telemetry.failures import BackendError
from gateway.telemetry.metrics import INSTANCE_ENDS, INSTANCES

log = logging.getLogger(__name__)

MAX_HTTP_INSTANCES = 20_000
FAILURE_MEMORY_SECONDS = 300
EVICTION_GRACE_SECONDS = 10
"""The time that a busy instance has to finish its calls, when another tenant needs its place."""

_LIMITED_METHODS = frozenset(
    (
        "tools/call",
        "prompts/get",
        "resources/read",
        "completion/complete",
        GET_SKILL,
        READ_DIRECTORY,
        *TASK_METHODS,
    )
)


class SharedByPools(NamedTuple):
    """What the pools of all backends have in common."""

    store: Store
    parking: Parking
    capacity: Capacity
    is_revoked: Callable[[Principal], bool]


class InstancePool:
    """Finds or starts the instance for each call to one backend, on this replica."""

    def __init__(self, name: str, settings: Settings, shared: SharedByPools) -> None:
        store, parking, capacity, self._is_caller_revoked = shared
        self.name = name
        self.settings = own = settings.backends[name]
        self.tells_users_apart = own.tells_users_apart
        self.lists_alike_for_all = own.lists_alike_for_all
        self.secrets = BackendSecrets(own)
        self.predecessors: list[InstancePool] = []
        """The pools of this name that a reload has replaced, for as long as they finish their calls."""
        self.on_change: Callable[[InstanceKey, str], None] = lambda instance_key, change: None
        """Called with the list that an instance says has changed, or with "used" (once) or "stopped".

        `BackendCatalog` sets it.
        """
        self.last_start: LatestStart | None = None
        self.last_failure: BackendError | None = None
        """Why an instance last failed to start, died or froze."""
        self._store = store
        self._parking = parking
        self.transports = TransportFactory(
            name, settings, self.secrets.for_child, capacity.descriptors, capacity.replies_in_flight
        )
        records = store if settings.redis else RestartFile(settings.data_dir)
        memory = EraMemory(name, own, records)
        self._connector = Connector(own, self.transports.transport, parking, self._notify_session, memory)
        self._sharing = Sharing(own, self._connector)
        # These are bound here, and not wrapped in methods, because every call uses them.
        self.key_for = self._sharing.key_for
        self.listing_key_for = self._sharing.listing_key_for
        self.needs_lease = self._sharing.needs_lease
        self._restarts = Restarts(name, records)
        self._capacity = capacity
        self._capacity_set = capacity.children if own.command else capacity.http_instances
        self._can_adopt_spare = "data" not in own.names
        self._current: dict[InstanceKey, Instance] = {}
        self._all: set[Instance] = set()
        """The instances in `_current`, and retired ones until their calls have ended."""
        self._stopping: dict[asyncio.Task[None], Instance] = {}
        self._failures: Cache[InstanceKey, tuple[int, float]] = Cache(MAX_HTTP_INSTANCES)
        self._evicted_subscribers: Cache[InstanceKey, bool] = Cache(MAX_HTTP_INSTANCES)
        self._spares_wanted: dict[InstanceKey, Call] = {}
        self._closed = False
        self._maintenance = supervise("instances", self._maintain)

    def keeps_instances_under(self, settings: BackendSettings) -> bool:
        """Whether the running instances can go on serving under these settings."""
        same_era = settings.era in ("auto", self.settings.era, self._connector.era)
        return same_era and settings.launches_like(self.settings)

    def reconfigure(self, settings: Settings) -> None:
        """Takes up settings for which `keeps_instances_under` holds."""
        before, own = self.settings, settings.backends[self.name]
        self.settings, self.tells_users_apart = own, own.tells_users_apart
        self.lists_alike_for_all = own.lists_alike_for_all
        if own != before:
            self.secrets.reconfigure(own)
        self.transports.reconfigure(settings)
        self._connector.reconfigure(own)
        self._sharing.reconfigure(own)
        for instance in self._all:
            if instance.adapter:
                self._apply_relay(instance.adapter)
        if (before.catalog, before.replicate) != (own.catalog, own.replicate):
            # Their holders then subscribe again, at the instance or on the replica that now applies.
            self._end_subscriptions()

    def _apply_relay(self, adapter: Adapter) -> None:
        adapter.set_relay(self._connector.relay_for(adapter.era, adapter.connection))

    def is_revoked(self, instance_key: InstanceKey) -> bool:
        """Whether the instance's user or tenant is revoked.

        Revoking one client or token does not count: the user's other clients still need the instance.
        """
        return self._is_caller_revoked(Principal(tenant=instance_key.tenant, user=instance_key.user))

    def _notify_session(self, session: str, notification: Json) -> None:
        self._store.publish(SessionNotification(session=session, notification=notification))

    def is_running(self, instance_key: InstanceKey) -> bool:
        return instance_key in self._current

    def instances(self) -> list[Instance]:
        """Returns those that have not been told to stop."""
        return list(self._all)

    def ending(self) -> list[asyncio.Task[None]]:
        """Returns a task for each instance that has been told to stop, and has not yet ended."""
        return list(self._stopping)

    def instance_keys(self) -> set[InstanceKey]:
        """Returns the key of every instance that has not yet ended, those of predecessors too."""
        own = {instance.key for instance in (*self._all, *self._stopping.values())}
        return own.union(*(earlier.instance_keys() for earlier in self.predecessors))

    async def resolve_sharing(self, call: Call) -> None:
        """Makes `key_for` and `needs_lease` final, by finding out whether an HTTP backend is stateless."""
        if self.settings.url and self._connector.era == "auto":
            probe = call.then("server/discover", {})
            probe.instance_key = InstanceKey(call.caller.tenant, call.caller.user, SPARE)
            await self.call(probe)
            if instance := self._current.get(probe.instance_key):
                self._retire(instance)

    async def call(self, call: Call) -> Json:
        """Runs a call on the instance that its key names, and returns the result."""
        if "requestState" in call.params:
            if self._parking.find(call.caller.key, call.params["requestState"]):
                return await self._resume(call)
            if call.method == ABANDON:
                return {}
        if self.predecessors and (earlier := self._predecessor_with_task(call)):
            return await earlier.call(call)
        may_be_limited = self.settings.concurrency or self._parking.detached_by_tenant
        if may_be_limited and call.method in _LIMITED_METHODS:
            return await self._call_with_slot(call)
        return await self._send(call)

    async def _resume(self, call: Call) -> Json:
        """Continues a parked call, which already holds its concurrency slot.

        It never starts an instance: that would wait for the data folder, which the parked call's child has.
        """
        instance = self._current.get(call.instance_key)
        if instance and instance.adapter:
            return await self._send(call)
        interactive = self._parking.take(call.caller.key, call.params["requestState"])
        assert interactive
        return await interactive.continue_with(interactive, call)

    def _predecessor_with_task(self, call: Call) -> "InstancePool | None":
        """Returns the replaced pool whose child runs this call's task. Only that child can report on it."""
        if call.method not in TASK_METHODS or not self.settings.command:
            return None
        for earlier in self.predecessors:
            instance = earlier._current.get(call.instance_key) if earlier.settings.command else None
            if instance and instance.adapter and instance.adapter.runs_task(call.params.get("taskId")):
                return earlier
        return None

    async def _call_with_slot(self, call: Call) -> Json:
        await check_parked_calls(self._store, self._parking, call)
        release = None
        if self.settings.concurrency:
            slot = await acquire_backend_slot(self._store, self.name, self.settings.concurrency)
            release = functools.partial(self._store.release, slot)
        try:
            result = await self._send(call)
            parked = self._parking.find(call.caller.key, result.get("requestState"))
            if parked and parked.outcome is None:
                parked.release, release = release, None
            return result
        finally:
            if release:
                release()

    async def _send(self, call: Call, resend: bool = True) -> Json:
        instance = self._current.get(call.instance_key) or self._new_instance(call)
        if call.credentials and self.settings.command and instance.credentials != call.credentials:
            self._retire(instance)  # The user has replaced the keys that this child was started with.
            instance = self._new_instance(call)
        subscribes = call.method == LISTEN
        instance.requests += 1
        instance.subscriptions += subscribes
        try:
            adapter = instance.adapter or await instance.started()
            if call.method == "server/discover":
                return adapter.describe()
            if instance.used or call.method.endswith("/list") or call.params.get("notifications") == {}:
                result = await adapter.call(call)
            else:
                instance.used = True
                self.on_change(instance.key, "used")
                result = await adapter.call(call)
                self._failures.discard(instance.key)
            if (
                call.method == "tools/call"
                and self._holds_user_state(adapter)
                and not instance.users.get(call.caller.key)
            ):
                await self._restarts.tell_user(instance, call, result, self.settings.idle)
            return result
        except NotSent:
            if not resend or "requestState" in call.params:
                raise
            # A backend that has restarted has forgotten the spare's session too.
            if spare := self._idle_spare(call.instance_key.tenant):
                self._retire(spare)
        except asyncio.CancelledError:
            if self.settings.command and not subscribes and not instance.liveness_check:
                instance.liveness_check = spawn(self._replace_if_frozen(instance, call.then("", {})))
            raise
        finally:
            instance.requests -= 1
            instance.subscriptions -= subscribes
            instance.last_used = time.monotonic()
        return await self._send(call, resend=False)

    def _holds_user_state(self, adapter: Adapter) -> bool:
        """Whether an instance may remember earlier calls. `replicate` promises that it does not."""
        return adapter.connection.transport.has_session and not self.settings.replicate

    async def _replace_if_frozen(self, instance: Instance, abandoned: Call) -> None:
        try:
            if instance.adapter and await is_frozen(instance.adapter, abandoned) and instance in self._all:
                log.warning(
                    "backend %s: %s has stopped answering, and will be replaced",
                    self.name,
                    instance.describe(),
                )
                self.last_failure = BackendError("it has stopped answering", time.time(), instance.key.tenant)
                self._stop(instance, "frozen")
        finally:
            instance.liveness_check = None

    def _idle_spare(self, tenant: str) -> Instance | None:
        spare = self._current.get(InstanceKey("" if self.lists_alike_for_all else tenant, "", SPARE))
        return spare if spare and not spare.busy else None

    def _new_instance(self, call: Call) -> Instance:
        """Takes over the spare instance for this call, or else starts one."""
        instance_key = call.instance_key
        if self._closed:
            raise backend_down("it was removed, or the gateway is stopping")
        if self.is_revoked(instance_key):
            raise Failure("revoked", "Access has been revoked. Sign in again, or ask the gateway's operator.")
        spare = None
        if instance_key.user and self._can_adopt_spare:
            spare = self._idle_spare(instance_key.tenant)
            self._want_spare(call)
        if spare and spare.adapter:
            self._current[instance_key] = self._current.pop(spare.key)
            spare.key = spare.adapter.key = instance_key
            return spare
        failures, failed_at = self._failures.get(instance_key) or (0, 0)
        wait = failed_at + back_off(max(0, failures - 1)) - time.monotonic()
        if wait > 1:
            raise backend_down(f"it has failed {failures} times in a row; the next try is in {wait:.0f} s")
        usage = typical_usage(self._all) if self.settings.command else ASSUMED_USAGE
        instance = Instance(instance_key, usage, self._evict)
        instance.credentials = call.credentials
        evictions = self._make_room(instance, call)
        self._current[instance_key] = instance
        self._all.add(instance)
        self._capacity_set.add(instance)
        INSTANCES.labels(self.name).inc()
        instance.start(self._start(instance, call.then("", {}), wait, evictions))
        return instance

    def _want_spare(self, call: Call) -> None:
        """Notes that a child should be started ahead for the next new user, if it could serve anyone."""
        key = self.listing_key_for(call.caller)
        if self.settings.command and key.is_spare and not call.instance_key.is_spare:
            self._spares_wanted[key] = Call(
                key, Principal(tenant=key.tenant, user=""), "", {}, call.limits, {}
            )

    def _start_wanted_spares(self) -> None:
        wanted, self._spares_wanted = self._spares_wanted, {}
        for key, call in wanted.items():
            if key not in self._current:
                with suppress(Failure):
                    self._new_instance(call)

    def _make_room(self, instance: Instance, call: Call) -> list[asyncio.Task[None]]:
        newcomer = Newcomer(
            instance=instance,
            tenant=call.caller.tenant if instance.key.is_spare else instance.key.tenant,
            is_child=bool(self.settings.command),
            siblings=self._all,
            max_instances=self._max_instances,
            subscribes=call.method == LISTEN,
            was_evicted=bool(self._evicted_subscribers.get(instance.key)),
        )
        victims = plan_evictions(newcomer, self._capacity)
        if victims and not call.method:
            raise backend_down("there is no room for a spare that nobody has asked for")
        return [victim.evict(victim, limit) for victim, limit in victims.items()]

    @property
    def _max_instances(self) -> int:
        return self.settings.max_instances or MAX_HTTP_INSTANCES

    def _evict(self, instance: Instance, limit: str) -> asyncio.Task[None]:
        if instance.used and not self._sharing.stateless:
            log.warning(
                "backend %s: %s is stopped early to stay within %s; if that happens often, raise that "
                "limit or shorten `idle`",
                self.name,
                instance.describe(),
                limit,
            )
        if instance.subscriptions:
            self._evicted_subscribers.put(instance.key, True, self.settings.idle)
        return self._stop(instance, "evicted", min(EVICTION_GRACE_SECONDS, self.settings.start_timeout / 2))

    async def _start(
        self, instance: Instance, call: Call, wait: float, evictions: list[asyncio.Task[None]]
    ) -> Adapter | Failure:
        was_stateless = self._sharing.stateless
        try:
            await asyncio.sleep(max(wait, 0))
            adapter = await self._connect(instance, call, evictions)
        except Failure as error:
            failure = error
        except Exception as error:
            log.exception("backend %s: an instance could not be started, which is a bug", self.name)
            failure = internal_failure(error)
        else:
            instance.adapter, adapter.key = adapter, instance.key
            self.last_start = LatestStart.of(
                adapter, instance.key.tenant, self.secrets.for_child(call.caller)
            )
            self._apply_relay(adapter)  # A reload may have changed it during the start.
            adapter.on_change = lambda kind: self._on_list_change(instance, kind)
            adapter.connection.on_outdated = lambda: self._on_outdated(instance)
            adapter.connection.on_closed = lambda failure: self._on_failure(instance, failure)
            if adapter.connection.failure:
                self._on_failure(instance, adapter.connection.failure)
            elif self._sharing.stateless != was_stateless and instance.key not in (
                self.key_for(call.caller, ""),
                self.listing_key_for(call.caller),
            ):
                adapter.connection.outdated()  # Now that the era is known, instances are shared differently.
            return adapter
        asyncio.get_running_loop().call_soon(self._on_failure, instance, failure)
        return failure

    async def _connect(self, instance: Instance, call: Call, evictions: list[asyncio.Task[None]]) -> Adapter:
        if call.credentials:
            self.secrets.redactor(call.caller, call.credentials)  # A child may print them as it starts.
        adapter = await start_within(
            self.settings.start_timeout,
            call,
            transports=self.transports,
            connector=self._connector,
            leaving=(evictions + self._exiting_children()) if self.settings.command else [],
            redact=self.secrets.for_child,
        )
        instance_key = instance.key
        if self.settings.one_user and not (
            self._sharing.stateless or instance_key.user or instance_key.is_spare
        ):
            # The waiting callers were grouped as for a stateless backend, and must not share a session.
            spawn(adapter.connection.close())
            raise backend_down("it has changed its era")
        return adapter

    def _exiting_children(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are stopping children, and so are about to free memory.

        Children that are still finishing calls are left out: their room is promised to someone else.
        """
        return [task for task, instance in self._stopping.items() if instance.activity != Activity.WORKING]

    def _on_list_change(self, instance: Instance, kind: str) -> None:
        if self._current.get(instance.key) is instance:
            self.on_change(instance.key, kind)

    def _on_outdated(self, instance: Instance) -> None:
        # If the backend has restarted, the next call must not take over a spare from before that.
        was_serving = instance.used and self._current.get(instance.key) is instance
        if was_serving and (spare := self._idle_spare(instance.key.tenant)):
            self._retire(spare)
        self._retire(instance)

    def _on_failure(self, instance: Instance, failure: Failure) -> None:
        if instance in self._all:
            log.warning("backend %s: %s", self.name, failure.detail or failure.message)
            self.last_failure = BackendError.of(failure, instance.key.tenant)
            # An HTTP backend costs nothing to try, and should be seen the moment it is back.
            if self.settings.command:
                failures, _ = self._failures.get(instance.key) or (0, 0)
                self._failures.put(instance.key, (failures + 1, time.monotonic()), FAILURE_MEMORY_SECONDS)
            self._stop(instance, "failed")

    def _retire(self, instance: Instance) -> None:
        """Stops giving new calls to an instance. Its running calls go on."""
        if self._current.get(instance.key) is instance:
            del self._current[instance.key]
            self.on_change(instance.key, "stopped")

    def _stop(self, instance: Instance, cause: str, grace: float = 0) -> asyncio.Task[None]:
        self._retire(instance)
        self._all.discard(instance)
        self._capacity_set.discard(instance)
        INSTANCES.labels(self.name).dec()
        INSTANCE_ENDS.labels(self.name, cause).inc()
        if instance.used and instance.adapter and self._holds_user_state(instance.adapter):
            spawn(self._restarts.record_end(instance, cause, self.settings.idle))
        stopping = spawn(instance.stop(grace))
        self._stopping[stopping] = instance
        stopping.add_done_callback(self._stopping.pop)
        self._capacity.stopping.add(instance)
        stopping.add_done_callback(lambda _: self._capacity.stopping.discard(instance))
        return stopping

    def stop_where(self, matches: Callable[[InstanceKey], bool], cause: str) -> None:
        for earlier in self.predecessors:
            earlier.stop_where(matches, cause)
        for instance in [instance for instance in self._all if matches(instance.key)]:
            if instance.used and cause in ("lease_lost", "revoked"):
                log.warning("backend %s: %s is stopped (%s)", self.name, instance.describe(), cause)
            self._stop(instance, cause)

    async def _maintain(self) -> None:
        """Stops idle and retired instances, keeps the others within the limits, and starts spares."""
        while True:
            await asyncio.sleep(min(1, self.settings.idle / 2))
            idle_since = time.monotonic() - self.settings.idle
            for instance in list(self._all):
                outdated = self._current.get(instance.key) is not instance
                if (outdated or instance.last_used < idle_since) and not instance.busy:
                    self._stop(instance, "outdated" if outdated else "idle")
            # A container is not a descendant of the gateway, so only the engine's client would be measured.
            if self._all and self.settings.command and not runs_containers(self.settings):
                await measure_some(self._all)
            self._evict_excess()
            self._start_wanted_spares()

    def _evict_excess(self) -> None:
        """Evicts idle instances when children have grown, or a reload has lowered `max_instances`."""
        while len(self._all) > self._max_instances and (victim := least_needed_idle(self._all)):
            self._evict(victim, "max_instances")
        children = self._capacity.children
        if self._all and self.settings.command:
            limit = self._capacity.shortage_among(children, self._capacity.memory)
            if limit and (victim := least_needed_idle(children)):
                victim.evict(victim, limit)

    def _end_subscriptions(self) -> None:
        for instance in self._all:
            if instance.adapter:
                instance.adapter.connection.interrupted()

    async def close(self, grace: float = 0, linger: float = 0) -> None:
        """Stops all instances. Calls may arrive for `linger` seconds, and have `grace` seconds to finish."""
        deadline = time.monotonic() + grace
        self._spares_wanted, self._can_adopt_spare = {}, False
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
            self._maintenance.cancel()
            for instance in list(self._all):
                self._stop(instance, "closed")
            if self._stopping:
                await asyncio.wait([*self._stopping])
            await self.transports.close()
