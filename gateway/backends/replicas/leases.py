"""With replicas, each child or legacy backend session runs on the one replica that holds its lease."""

import asyncio
import functools
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from gateway.backends.call import Call
from gateway.backends.pool import InstancePool
from gateway.backends.replicas.forwarding import Forwarder
from gateway.backends.replicas.lease_markers import LeaseMarker
from gateway.backends.transports.interface import NotSent, backend_down
from gateway.base.cache import Cache
from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.base.tasks import supervise
from gateway.cluster.messages import ContactLost, ReplicaLeaving
from gateway.cluster.store import RESTATE_SECONDS, SharedStore, StoreDown
from gateway.config.settings import Limits
from gateway.protocol.messages import Json, encode

log = logging.getLogger(__name__)

SETTLE_SECONDS = 1.5
"""After an outage, replicas that have instances get this long to claim their leases again."""
RETRY_SECONDS = 0.05
MAX_CACHED_HOLDERS = 50_000


class Leases:
    """Sends each call to the replica that holds its instance's lease, and claims the lease if none does."""

    def __init__(self, store: SharedStore, limits_for: Callable[[Principal], Limits]) -> None:
        self.pools: dict[str, InstancePool] = {}
        """The pool of each backend. `BackendRegistry` keeps it current."""
        self._store = store
        self._forwarder = Forwarder(store, self._serve_forwarded, limits_for)
        self._held: set[tuple[str, InstanceKey]] = set()
        self._markers: dict[tuple[str, InstanceKey], LeaseMarker] = {}
        """The marker of each of our leases whose child has a `{data}` folder."""
        self._running_calls: Counter[tuple[str, InstanceKey]] = Counter()
        self._claiming: list[tuple[str, InstanceKey]] = []
        self._other_holders: Cache[tuple[str, InstanceKey], str] = Cache(MAX_CACHED_HOLDERS)
        self._leaving = False
        self._reclaim_at = time.monotonic() + RESTATE_SECONDS
        self._maintaining = supervise("leases", self._maintain)
        store.events.subscribe(ReplicaLeaving, lambda event: self._other_holders.clear())
        store.events.subscribe(ContactLost, self._on_contact_lost)

    def holds(self, backend: str, instance_key: InstanceKey) -> bool:
        return (backend, instance_key) in self._held

    async def call(self, pool: InstancePool, call: Call) -> Json:
        """Runs a call here or forwards it. It looks for the lease's holder until the call times out."""
        key = (pool.name, call.instance_key)
        if pool.needs_lease(call.instance_key):
            await pool.resolve_sharing(call)
        try:
            while pool.needs_lease(call.instance_key) and key not in self._held:
                holder = self._other_holders.get(key) or await self._claim(
                    key, marker=self._marker(pool, call)
                )
                if holder != self._store.replica:
                    try:
                        return await self._forwarder.forward(holder, pool.name, call)
                    except NotSent as error:
                        if error.reason != "moved":
                            raise
                    self._other_holders.discard(key)
                    await asyncio.sleep(RETRY_SECONDS)
        except StoreDown as down:
            raise down.as_failure() from None
        return await self._call_here(pool, call)

    async def _call_here(self, pool: InstancePool, call: Call) -> Json:
        """Runs a call on this replica, and keeps its lease from being released meanwhile.

        A call may wait before its child starts. If the lease went in that time, the child would hold its
        folder's lock against the next holder.
        """
        if not pool.settings.command:
            return await pool.call(call)
        key = (pool.name, call.instance_key)
        self._running_calls[key] += 1
        try:
            return await pool.call(call)
        finally:
            self._running_calls[key] -= 1
            if not self._running_calls[key]:
                del self._running_calls[key]

    def _marker(self, pool: InstancePool, call: Call) -> LeaseMarker | None:
        lock = pool.transports.lock_of(call)
        return LeaseMarker(lock.path, self._store.replica) if lock else None

    async def _claim(
        self, key: tuple[str, InstanceKey], settle: bool = True, marker: LeaseMarker | None = None
    ) -> str:
        """Claims a lease, and returns the replica that now holds it."""
        if settle and self._store.up:
            await asyncio.sleep(max(0, self._store.up_since + SETTLE_SECONDS - time.monotonic()))
        self._claiming.append(key)
        try:
            holder = await self._store.claim(encode(key).decode())
            if marker and holder == self._store.replica:
                await marker.write()
        finally:
            self._claiming.remove(key)
        if holder == self._store.replica:
            self._held.add(key)
            if marker:
                self._markers[key] = marker
        else:
            self._forget(key)
            self._store.others.add(holder)
            self._other_holders.put(key, holder, 60)
        return holder

    def _forget(self, key: tuple[str, InstanceKey]) -> None:
        self._held.discard(key)
        self._markers.pop(key, None)

    async def _serve_forwarded(self, name: str, call: Call) -> Json:
        pool = self.pools.get(name)
        if pool is None:
            raise backend_down("the replica that held its lease no longer has this backend")
        resumes = "requestState" in call.params and pool.is_running(call.instance_key)
        key = (name, call.instance_key)
        if not (resumes or self._leaving or key in self._held):
            # We may hold the lease without knowing, if a claim was cancelled before its answer came.
            await self._claim(key, marker=self._marker(pool, call))
        if not resumes and (self._leaving or key not in self._held):
            raise NotSent("moved", "The backend's instance has moved to another replica. Try again.")
        if pool.secrets.can_rotate:
            return await pool.secrets.redacting(call, functools.partial(self._call_here, pool))
        return await self._call_here(pool, call)

    def _on_contact_lost(self, event: ContactLost) -> None:
        self._other_holders.clear()
        if event.replica == self._store.replica:
            self._reclaim_at = 0

    async def _maintain(self) -> None:
        for tick in itertools.count():
            await asyncio.sleep(RETRY_SECONDS * 2)
            with suppress(StoreDown):
                if self._store.up and self._reclaim_at < time.monotonic():
                    await self._reclaim_all()
                if self._store.up and (self._leaving or tick % 20 == 0):
                    await self._release_unused()
            if not self._store.up and tick % 5 == 0:
                await self._stop_instances_taken_over()

    async def _stop_instances_taken_over(self) -> None:
        """Stops the instances whose marker names another replica. Without Redis, nothing else can say so."""
        markers = dict(self._markers)
        taken = await asyncio.to_thread(lambda: [key for key in markers if markers[key].names_another()])
        for key in taken:
            if not self._store.up:  # Otherwise Redis decides.
                self._forget(key)
                self._stop_instance(key)

    async def _reclaim_all(self) -> None:
        self._reclaim_at = time.monotonic() + RESTATE_SECONDS
        try:
            await asyncio.gather(*map(self._reclaim, list(self._held)))
        except Exception:
            self._reclaim_at = 0
            raise

    async def _reclaim(self, key: tuple[str, InstanceKey]) -> None:
        if await self._claim(key, settle=False, marker=self._markers.get(key)) != self._store.replica:
            self._stop_instance(key)

    def _stop_instance(self, key: tuple[str, InstanceKey]) -> None:
        name, lost = key
        if pool := self.pools.get(name):
            log.warning(
                "backend %s: another replica has taken over one of its instances, so the one here is stopped",
                name,
            )
            pool.stop_where(lambda instance_key: instance_key == lost, "lease_lost")

    async def _release_unused(self) -> None:
        # While this replica stops, a child keeps its lease until it has ended. Two HTTP sessions may overlap.
        used = {
            (name, instance_key)
            for name, pool in self.pools.items()
            if pool.settings.command or not self._leaving
            for instance_key in pool.instance_keys()
            if pool.needs_lease(instance_key)
        }
        used.update(self._running_calls)
        # Otherwise a claim under way would report a lease that we have just released.
        used.update(self._claiming)
        unused = self._held - used
        for key in unused:
            self._forget(key)
        await asyncio.gather(*(self._store.resign(encode(key).decode()) for key in unused))

    def leave(self) -> None:
        """Refuses further forwarded calls, which then go to the next holder. Running ones may finish."""
        self._leaving = True

    async def close(self) -> None:
        self._maintaining.cancel()
        with suppress(StoreDown):
            await self._release_unused()
        self._store.send(ReplicaLeaving())
        await asyncio.sleep(RETRY_SECONDS * 4)  # Calls that are on their way here are sent back.
