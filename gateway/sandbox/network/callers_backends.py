"""Finds the addresses of HTTP backends whose host depends on the caller, as in `https://{tenant}.crm.example`.

Such a backend has no list of hosts. So its URL is filled in for every caller that this process knows of, and
the hosts are looked up in the background, again and again.
"""

import asyncio
import logging
import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from gateway.base.addresses import is_public
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.config.backends import BackendSettings
from gateway.config.destinations import IpAddress
from gateway.config.settings import Settings
from gateway.config.template import MissingSecret, Template
from gateway.sandbox.network import this_host
from gateway.sandbox.network.endpoints import SocketAddress
from gateway.sandbox.network.urls import VARIES, fixed_text, hosts_in

log = logging.getLogger(__name__)

ADDRESS_SECONDS = 86400
"""An address stays reserved for this long after the host last resolved to it."""
MAX_HOSTS = 20_000
MAX_ADDRESSES = 100_000
MAX_ADDRESSES_OF_HOST = 64
MAX_WAITING_LOOKUPS = 1024
HOSTS_IN_A_ROUND = 512

ALL_TENANTS = None
"""In place of a tenant, it stands for a child that all tenants share."""
_EVERY_CHILD = ""
_STRANGER = "no-such-caller"
"""With a wildcard record in DNS, this made-up caller's host has the addresses of everyone's."""


class _Host(NamedTuple):
    """Where one backend is for one caller."""

    url: Template
    name: str
    port: int
    tenant: str
    """Whose children are kept from its public addresses, or _EVERY_CHILD."""


class CallersBackends:
    """The hosts and addresses that callers' backends have. Only `find` is for other threads."""

    def __init__(self) -> None:
        self._backends: dict[str, BackendSettings] = {}
        self._named_tenants: list[str] = []
        self._hosts: Cache[_Host, Future[None]] = Cache(MAX_HOSTS)
        """Each has its first lookup."""
        self._waiting: set[Future[None]] = set()
        self._rest_of_cycle: list[_Host] = []
        self._addresses: Cache[tuple[Template, IpAddress, int, str | None], bool] = Cache(MAX_ADDRESSES)
        """By `url`, address, port and the tenant whose children may not go there."""
        self._lock = threading.Lock()
        # A slow name must hold up neither those of the config, nor the first lookup for a new caller.
        self._first_resolvers = ThreadPoolExecutor(4, "callers-resolver")
        self._later_resolvers = ThreadPoolExecutor(2, "callers-refresher")

    def configure(self, settings: Settings) -> None:
        self._backends = {
            name: each for name, each in settings.backends.items() if _fixed_end(each) is not None
        }
        self._named_tenants = [tenant for each in settings.issuers for tenant in each.own_tenants or ()]

    def note(self, caller: Principal) -> list[Future[None]]:
        """Takes note of a caller's backends. Returns the lookups that have not finished yet."""
        unfinished = []
        for host in self._hosts_of(caller):
            lookup = self._hosts.get(host) or self._begin_lookup(host)
            self._hosts.put(host, lookup, math.inf)
            if not lookup.done():
                unfinished.append(lookup)
        return unfinished

    async def refresh(self) -> None:
        """Looks up the hosts of the tenants that the config names, and the next of those that are known."""
        if not self._backends:
            return
        for tenant in (_STRANGER, *self._named_tenants):
            self.note(Principal(tenant=tenant, user=_STRANGER))
            await asyncio.sleep(0)  # There may be thousands, each with a file to read.
        hosts = self._rest_of_cycle or [host for host, _ in self._hosts.items()]
        self._rest_of_cycle = hosts[HOSTS_IN_A_ROUND:]
        urls = {backend.url for backend in self._backends.values()}
        due = [host for host in hosts[:HOSTS_IN_A_ROUND] if host.url in urls]
        loop = asyncio.get_running_loop()
        await asyncio.gather(
            *(loop.run_in_executor(self._later_resolvers, self._look_up, each) for each in due)
        )

    def find(self, peer: SocketAddress, tenant: str | None) -> str | None:
        """Returns the name of the backend that is at this address and port, for a child of this tenant."""
        address = this_host.as_one_address(peer.address)
        with self._lock:
            for name, backend in self._backends.items():
                assert backend.url
                for closed_to in (_EVERY_CHILD, tenant):
                    if self._addresses.get((backend.url, address, peer.port, closed_to)):
                        return name
        return None

    def _hosts_of(self, caller: Principal) -> Iterator[_Host]:
        for settings in self._backends.values():
            assert settings.url
            try:
                found = next(hosts_in(settings.url_for(caller)), None)
            except (ValueError, MissingSecret):
                continue  # This caller has no such backend.
            if found:
                name, fixed_end = found[0].lower(), _fixed_end(settings) or ""
                # Outside a domain that the config fixes, a tenant may run the name's DNS. It must not be
                # able to close a public site to other tenants' children.
                is_in_fixed_domain = fixed_end.count(".") >= 2 and name.endswith(fixed_end)
                yield _Host(
                    settings.url, name, found[1], _EVERY_CHILD if is_in_fixed_domain else caller.tenant
                )

    def _begin_lookup(self, host: _Host) -> Future[None]:
        if len(self._waiting) >= MAX_WAITING_LOOKUPS:
            left_to_refresh: Future[None] = Future()
            left_to_refresh.set_result(None)
            return left_to_refresh
        lookup = self._first_resolvers.submit(self._look_up, host)
        self._waiting.add(lookup)
        lookup.add_done_callback(self._end_lookup)
        return lookup

    def _end_lookup(self, lookup: Future[None]) -> None:
        self._waiting.discard(lookup)
        if error := lookup.exception():
            log.error("the host of a caller's backend could not be looked up", exc_info=error)

    def _look_up(self, host: _Host) -> None:
        for found in this_host.addresses_of(host.name)[:MAX_ADDRESSES_OF_HOST]:
            address = this_host.as_one_address(found)
            tenants: list[str | None] = [_EVERY_CHILD]
            if host.tenant != _EVERY_CHILD and is_public(str(address)):
                tenants = [host.tenant, ALL_TENANTS]
            with self._lock:
                for tenant in tenants:
                    self._addresses.put((host.url, address, host.port, tenant), True, ADDRESS_SECONDS)


def _fixed_end(backend: BackendSettings) -> str | None:
    """Returns what all of a backend's hosts end with, or None unless its host depends on the caller."""
    if not backend.url or not backend.url.names:
        return None
    host, _ = next(hosts_in(fixed_text(backend.url)), (VARIES, 0))
    return host.rpartition(VARIES)[2].lower() if VARIES in host else None
