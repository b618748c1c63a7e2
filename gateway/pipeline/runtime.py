"""All that a running gateway is made of, and its replacement on a reload."""

import asyncio
import secrets

import msgspec

from gateway.auth.authenticator import Authenticator
from gateway.auth.broker import Broker
from gateway.backends.parking import Parking
from gateway.base.files import read_or_create
from gateway.base.sealing import Sealer
from gateway.base.tasks import spawn
from gateway.config.settings import Limits, Settings
from gateway.pipeline.upstream import Upstream
from gateway.policy.policies import Policies
from gateway.store.interface import Store

RELOADED_KEYS = ("origins", "policies", "limits", "tenants", "backends", "metrics")
RETIREMENT_SECONDS = 3600
"""The most that a replaced backend is kept for the calls that it is serving."""


def make_sealer(settings: Settings) -> Sealer:
    def generate() -> bytes:
        return secrets.token_urlsafe(32).encode()

    return Sealer(
        settings.secret or [read_or_create(settings.data_dir / "secret", generate).decode().strip()]
    )


class Runtime:
    def __init__(self, settings: Settings, policies: Policies, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.sealer = make_sealer(settings)
        self.authenticator = Authenticator(settings, store)
        self.broker = Broker(settings, store)
        self.upstreams: dict[str, Upstream] = {}
        self.version = 0
        self._parking = Parking()
        self._retiring: set[asyncio.Task[None]] = set()
        self.apply(settings, policies)

    def apply(self, settings: Settings, policies: Policies) -> None:
        """Atomic, since nothing here waits. A backend whose settings are the same keeps its instances."""
        settings = msgspec.structs.replace(
            self.settings, **{key: getattr(settings, key) for key in RELOADED_KEYS}
        )
        kept = {
            name: each
            for name, each in self.upstreams.items()
            if settings.backends.get(name) == each.settings
        }
        upstreams: dict[str, Upstream] = {
            name: kept.get(name) or Upstream(name, settings, self.store, self.broker, self._parking)
            for name in settings.backends
        }
        for name in self.upstreams.keys() - kept.keys():
            retiring = spawn(self.upstreams[name].backend.close(RETIREMENT_SECONDS))
            self._retiring.add(retiring)
            retiring.add_done_callback(self._retiring.discard)
        self.settings, self.policies, self.upstreams = settings, policies, upstreams
        self.version += 1
        self._limits = {
            name: tenant.limits.applied_to(settings.limits) for name, tenant in settings.tenants.items()
        }

    def limits_of(self, tenant: str) -> Limits:
        return self._limits.get(tenant) or self.settings.limits

    async def close(self) -> None:
        for retiring in self._retiring:
            retiring.cancel()
        closing = [*self._retiring, *(upstream.backend.close() for upstream in self.upstreams.values())]
        await asyncio.gather(*closing, return_exceptions=True)
        await self.broker.close()
        await self.authenticator.close()
        await self.store.close()
