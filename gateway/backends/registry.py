"""The backends of a running gateway, and their replacement on a reload."""

import asyncio

from gateway.auth.credentials.accounts import Accounts
from gateway.auth.credentials.broker import Broker
from gateway.backends.backend import Backend
from gateway.backends.pool import InstancePool, SharedByPools
from gateway.backends.replicas.leases import Leases
from gateway.base.tasks import spawn
from gateway.cluster.events import AccountReplaced, RevocationsChanged
from gateway.cluster.messages import SessionEnded
from gateway.config.settings import Settings
from gateway.sandbox.denials import DENIALS

RETIREMENT_SECONDS = 3600
"""The most that a replaced backend is kept for the calls that it is serving."""


class BackendRegistry:
    """Holds a Backend for each in the config, and stops the instances that an event makes obsolete."""

    def __init__(
        self, shared: SharedByPools, broker: Broker, accounts: Accounts, leases: Leases | None
    ) -> None:
        self.backends: dict[str, Backend] = {}
        self._shared = shared
        self._broker = broker
        self._accounts = accounts
        self._leases = leases
        self._retiring: dict[asyncio.Task[None], InstancePool] = {}
        """The pools of replaced backends, by the task that closes each once its calls have ended."""
        events = shared.store.events
        events.subscribe(RevocationsChanged, self._stop_revoked)
        events.subscribe(AccountReplaced, self._stop_account_instances)
        events.subscribe(SessionEnded, self._stop_session_instances)

    def configure(self, settings: Settings) -> None:
        """A backend that is launched as before keeps its instances. If this raises, none is replaced."""
        kept = {
            name: backend
            for name, backend in self.backends.items()
            if name in settings.backends
            and backend.pool.keeps_instances_under(settings.backends[name])
            and not backend.pool.transports.must_confine_more_under(settings)
        }
        backends = {name: kept.get(name) or self._new_backend(name, settings) for name in settings.backends}
        for backend in kept.values():
            backend.reconfigure(settings)
        for name in self.backends.keys() - kept.keys():
            if name in backends:
                backends[name].secrets.inherit(self.backends[name].secrets)
            self._retire(self.backends[name].pool)
            DENIALS.forget(name)
        self.backends = backends
        self._link_predecessors()
        if self._leases:
            self._leases.pools = {name: backend.pool for name, backend in backends.items()}

    def _new_backend(self, name: str, settings: Settings) -> Backend:
        return Backend(InstancePool(name, settings, self._shared), self._broker, self._accounts, self._leases)

    def _retire(self, pool: InstancePool) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self._retiring[task]
            self._link_predecessors()

        pool.predecessors = []
        closing = spawn(pool.close(RETIREMENT_SECONDS, linger=2))
        self._retiring[closing] = pool
        closing.add_done_callback(forget)

    def _link_predecessors(self) -> None:
        for name, backend in self.backends.items():
            backend.pool.predecessors = [pool for pool in self._retiring.values() if pool.name == name]

    def _stop_revoked(self, event: RevocationsChanged) -> None:
        self._shared.parking.give_up_where(self._shared.is_revoked)
        pools = [backend.pool for backend in self.backends.values()]
        for pool in (*pools, *self._retiring.values()):
            pool.stop_where(pool.is_revoked, "revoked")

    def _stop_account_instances(self, event: AccountReplaced) -> None:
        """The user's next account may be another person's, so no session of the last one may go on."""
        if backend := self.backends.get(event.backend):
            backend.pool.stop_where(
                lambda key: (key.tenant, key.user) == (event.tenant, event.user), "account"
            )

    def _stop_session_instances(self, event: SessionEnded) -> None:
        for backend in self.backends.values():
            if backend.settings.isolation == "session":
                backend.pool.stop_where(lambda key: key.client_session == event.session, "session_ended")

    def stop_all_instances(self) -> None:
        for backend in self.backends.values():
            backend.pool.stop_where(lambda key: True, "closed")

    async def close(self, grace: float) -> None:
        """The calls that other replicas have forwarded to this one have `grace` seconds to finish."""
        if self._leases:
            self._leases.leave()
        else:
            grace = 0
        await asyncio.gather(*(backend.pool.close(grace) for backend in self.backends.values()))
        for retiring in self._retiring:
            retiring.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)
        if self._leases:
            await self._leases.close()
