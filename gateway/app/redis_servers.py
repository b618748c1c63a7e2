"""Finds the Redis servers that the config does not name, so that children are kept from those too."""

import asyncio
from contextlib import suppress

from gateway.base.cache import Cache
from gateway.base.tasks import supervise
from gateway.cluster.messages import ContactLost
from gateway.cluster.store import SharedStore, StoreDown
from gateway.config.units import Address
from gateway.sandbox.network.reserved import REMEMBERED_SECONDS, RESERVED, Service

REPEAT_SECONDS = 30
MAX_SERVERS = 1024


class RedisServers:
    """Reserves the master that Sentinel names, the nodes of a cluster, the replicas and the sentinels."""

    def __init__(self, store: SharedStore) -> None:
        self._store = store
        self._seen: Cache[Address, bool] = Cache(MAX_SERVERS)
        """A server that has dropped out, as an old master does, still holds the data."""

    def start(self) -> None:
        self._reserve([])
        self._store.events.subscribe(ContactLost, lambda event: self._reserve([]))
        supervise("redis_servers", self._keep_asking)

    async def _keep_asking(self) -> None:
        while True:
            others = []
            with suppress(StoreDown):
                others = await self._store.other_servers()
            self._reserve(others)
            await asyncio.sleep(REPEAT_SECONDS)

    def _reserve(self, others: list[Address]) -> None:
        for address in (*others, *self._store.addresses()):
            self._seen.put(address, True, REMEMBERED_SECONDS)
        servers = [Service(each.host, each.port, "the gateway's Redis") for each, _ in self._seen.items()]
        RESERVED.replace("redis", servers)
