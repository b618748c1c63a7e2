"""Finds out whether Redis is a cluster, and if so which of its nodes has our keys.

One script works on many keys at once, so on a cluster they must all be in one hash slot. They then have a
hash tag in their prefix, and the store talks to that slot's node as it would to a single server.
"""

import asyncio
import ipaddress
import re
from collections import deque
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis.exceptions import ClusterCrossSlotError, MovedError, RedisError, ResponseError

from gateway.cluster.redis.client import connect
from gateway.config.redis import RedisSettings, RedisUrl
from gateway.config.units import Address
from gateway.config.urls import is_loopback

FORMAT = 1
MAX_PROBES = 4


class Location:
    """Where the keys are: `client` and `settings` lead to their server, and they begin with `prefix`."""

    def __init__(self, settings: RedisSettings, timeout: float) -> None:
        self.settings = self._configured = settings
        self.client = connect(settings, timeout)
        self.prefix = self._plain_prefix = f"{settings.prefix}:{FORMAT}:"
        self._timeout = timeout
        self._nodes = deque([settings])
        """Whom to ask: the configured address, and each node that a cluster has named."""

    async def find(self) -> None:
        """Connects afresh. If that fails or is cancelled, the next call asks another node."""
        node = self._nodes[0]
        self._nodes.rotate(-1)
        await self._use(node)
        self.prefix = await self._probe()
        self._nodes = deque([self._configured, *await self._cluster_nodes()])

    @property
    def addresses(self) -> list[Address]:
        """Of the configured server and each node of a cluster, or of the master that Sentinel last named."""
        if master := getattr(self.client.connection_pool, "master_address", None):
            return [Address(*master)]
        urls = [urlsplit(node.url) for node in self._nodes if not node.sentinels]
        return [Address(url.hostname or "", url.port or 6379) for url in urls]

    async def other_servers(self) -> list[Address]:
        """Returns the servers that copy ours, and those that any sentinel knows of."""
        watching = getattr(self.client.connection_pool, "sentinel_manager", None)
        sentinels = watching.sentinels if watching else []
        reports = await asyncio.gather(self._replicas(), *map(self._known_to, sentinels))
        return [address for report in reports for address in report]

    async def _known_to(self, sentinel: Any) -> list[Address]:
        """Returns the other sentinels, and the replicas, including those that are now cut off."""
        master = self.client.connection_pool.service_name  # type: ignore[attr-defined]
        servers = []
        try:
            servers += await sentinel.sentinel_sentinels(master)
            servers += await sentinel.sentinel_slaves(master)
        except (RedisError, OSError):
            return []  # The gateway needs only one of its sentinels to be up.
        own_host = sentinel.connection_pool.connection_kwargs["host"]
        return [
            Address(own_host if is_loopback(each["ip"]) else each["ip"], each["port"]) for each in servers
        ]

    async def _replicas(self) -> list[Address]:
        """Returns the servers that copy ours. A proxy in front of Redis may name none."""
        try:
            report = await self.client.info("replication")
        except ResponseError:
            return []
        found = []
        for name, replica in report.items():
            if re.fullmatch(r"slave[0-9]+", name) and isinstance(replica, dict):
                host, port = str(replica.get("ip", "")), replica.get("port")
                # To the master, a replica on its own host may be at a loopback address.
                hosts = [each.host for each in self.addresses] if is_loopback(host) else [host]
                found += [Address(each, port) for each in hosts if isinstance(port, int)]
        return found

    async def _use(self, settings: RedisSettings) -> None:
        await self.client.connection_pool.disconnect()
        if settings != self.settings:
            self.settings, self.client = settings, connect(settings, self._timeout)

    async def _probe(self) -> str:
        """Runs a script on two keys, follows any redirect, and returns the prefix with which that works.

        INFO would not do: a service that hides its shards behind a proxy may call itself standalone. And a
        configured prefix that has a hash tag of its own stays as it is.
        """
        prefix = self._plain_prefix
        for _ in range(MAX_PROBES):
            try:
                await self.client.eval("return 1", 2, f"{prefix}a", f"{prefix}b")
            except MovedError as moved:
                await self._use(await self._settings_for(moved.host, moved.port))
            except ResponseError as error:
                if not isinstance(error, ClusterCrossSlotError) and "CROSSSLOT" not in str(error):
                    raise
                prefix = self._plain_prefix + "{" + self._configured.prefix + "}:"
            else:
                return prefix
        raise RedisError("no node of the cluster accepts the gateway's keys")

    async def _cluster_nodes(self) -> list[RedisSettings]:
        """The configured address may be that of the very node that fails next."""
        if "{" not in self.prefix:
            return []
        try:
            ranges = await self.client.execute_command("CLUSTER", "SLOTS")  # type: ignore[no-untyped-call]
        except ResponseError:
            return []  # A proxy has only one address.
        addresses = {(host or b"", port) for _, _, *nodes in ranges for host, port, *_ in nodes}
        return [await self._settings_for(host.decode(), port) for host, port in sorted(addresses)]

    async def _settings_for(self, host: str, port: int) -> RedisSettings:
        url = urlsplit(self._configured.url)
        name = url.hostname or ""
        # A certificate is for a name, but a cluster may name its nodes by the address behind that name.
        if url.scheme == "rediss" and _is_ip_address(host) and host in await _addresses_of(name):
            host = name
        # An empty host stands for the one that was asked.
        address = Address(host or urlsplit(self.settings.url).hostname or "", port)
        credentials, at, _ = url.netloc.rpartition("@")
        node_url = url._replace(netloc=f"{credentials}{at}{address}").geturl()
        return msgspec.structs.replace(self._configured, url=RedisUrl(node_url))


def _is_ip_address(host: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return True
    return False


async def _addresses_of(name: str) -> set[str]:
    return {str(found[4][0]) for found in await asyncio.get_running_loop().getaddrinfo(name, None)}
