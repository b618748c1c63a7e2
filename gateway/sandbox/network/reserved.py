"""The services that no child may reach, whatever its `sandbox.network` says.

They are the gateway itself and what it stands in front of. Through any of them a child could go round
policy, or read what belongs to other tenants.
"""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec

from gateway.base.cache import Cache
from gateway.config.destinations import IpAddress
from gateway.config.redis import RedisSettings
from gateway.config.settings import Settings
from gateway.config.template import Template
from gateway.sandbox.network import this_host
from gateway.sandbox.network.callers_backends import CallersBackends
from gateway.sandbox.network.endpoints import SocketAddress, plain_address
from gateway.sandbox.network.urls import VARIES, fixed_text, hosts_in

REMEMBERED_SECONDS = 3600
"""An address stays reserved this long after a service's name last resolved to it."""
MAX_REMEMBERED = 4096
REFRESH_SECONDS = 60


class Service(NamedTuple):
    """One host and port that is reserved."""

    host: str
    """An address or a name. In a name, `*` stands for a claim, which holds no dot."""
    port: int
    what: str
    """Says what it is, as in "the gateway's Redis"."""


class ReservedServices:
    """The reserved services of this process. Any thread may call `note_answer` and `find`."""

    def __init__(self) -> None:
        self.callers_backends = CallersBackends()
        self._by_source: dict[str, list[Service]] = {}
        self._resolved: Cache[tuple[str, IpAddress], bool] = Cache(MAX_REMEMBERED)
        """Each host with the addresses that it has had. A name may resolve differently each time."""
        self._last_answers: dict[str, set[IpAddress]] = {}
        """A name that has stopped resolving keeps these addresses, for however long that lasts."""
        self._lock = threading.Lock()
        self._config_has_changed = asyncio.Event()

    def configure(self, settings: Settings) -> None:
        """Takes up a config. That also binds the children that are already running."""
        self.replace("config", _services_in(settings))
        self.callers_backends.configure(settings)
        self._config_has_changed.set()

    def replace(self, source: str, services: Iterable[Service]) -> None:
        """Sets the services that one source knows of, such as the config or the other replicas."""
        self._by_source = self._by_source | {source: list(services)}

    async def keep_looking_up(self) -> None:
        """Learns addresses before any child asks, so that it does no harm if DNS fails at that moment."""
        while True:
            self._config_has_changed.clear()
            if "config" in self._by_source:  # Otherwise no backend has a child.
                await asyncio.gather(self._look_up_all(), self.callers_backends.refresh())
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS):
                    await self._config_has_changed.wait()

    async def _look_up_all(self) -> None:
        names = _names_of(self._services())
        with self._lock:
            self._last_answers = {name: last for name, last in self._last_answers.items() if name in names}
        if names:
            await asyncio.to_thread(self._look_up, names)

    def _look_up(self, names: set[str]) -> None:
        for name, addresses in this_host.resolve(names).items():
            if addresses:
                self.note_answer(name, addresses)
                last = set(map(this_host.as_one_address, addresses))
                with self._lock:
                    self._last_answers[name] = last

    def note_answer(self, name: str, addresses: list[IpAddress]) -> None:
        """Takes note of what a name has resolved to, if it is the name of a service."""
        for service in self._services():
            if name.count(".") == service.host.count(".") and fnmatchcase(name, service.host):
                for address in map(this_host.as_one_address, addresses):
                    with self._lock:
                        self._resolved.put((service.host, address), True, REMEMBERED_SECONDS)

    def find(self, peer: SocketAddress, tenant: str | None) -> str | None:
        """Says which service a child of this tenant would reach there, if any. It may wait for DNS."""
        candidates = [service for service in self._services() if service.port == peer.port]
        self._look_up(_names_of(candidates))
        address = this_host.as_one_address(peer.address)
        for service in candidates:
            if self._has_address(service.host, address):
                return service.what
        backend = self.callers_backends.find(peer, tenant)
        return f"the `url` of backends.{backend}" if backend else None

    def _has_address(self, host: str, address: IpAddress) -> bool:
        if literal := _as_address(host):
            return this_host.as_one_address(literal) == address
        with self._lock:
            return address in self._last_answers.get(host, ()) or bool(self._resolved.get((host, address)))

    def _services(self) -> Iterator[Service]:
        for services in self._by_source.values():
            yield from services


RESERVED = ReservedServices()


def _names_of(services: Iterable[Service]) -> set[str]:
    """Returns the hosts that can be looked up."""
    return {each.host for each in services if "*" not in each.host and not _as_address(each.host)}


def _as_address(host: str) -> IpAddress | None:
    try:
        return plain_address(host)
    except ValueError:
        return None


def _services_in(settings: Settings) -> Iterator[Service]:
    yield Service(settings.listen.host, settings.listen.port, "the gateway's own port")
    yield Service(settings.admin.host, settings.admin.port, "the gateway's admin port")
    yield from _at_url(settings.url, "the gateway's `url`")
    redis = settings.redis
    if isinstance(redis, RedisSettings) and redis.sentinels:
        for sentinel in redis.sentinels:
            yield Service(sentinel.host.lower(), sentinel.port, "a sentinel of the gateway's Redis")
    elif redis:
        yield from _at_url(redis.url if isinstance(redis, RedisSettings) else redis, "the gateway's Redis")
    # Each named entry that has a `url`: HTTP backends, outside checks, and whatever is added later.
    for key, section in msgspec.structs.asdict(settings).items():
        if isinstance(section, dict):
            for name, entry in section.items():
                url = getattr(entry, "url", None)
                if url and not _host_is_a_file(url):
                    text = fixed_text(url) if isinstance(url, Template) else url
                    yield from _at_url(text, f"the `url` of {key}.{name}")


def _host_is_a_file(url: Template | str) -> bool:
    """Such a host can be any name at all, so there is no pattern to compare a child's lookups with."""
    if not isinstance(url, Template) or next(hosts_in(fixed_text(url)), ("", 0))[0] != VARIES:
        return False
    return next(part.kind for part in url.parts if part.kind not in ("text", "outside")) == "file"


def _at_url(url: str, what: str) -> Iterator[Service]:
    # Only the first: a URL's query may hold another.
    if found := next(hosts_in(url), None):
        host, port = found
        yield Service(host.lower().removesuffix(".").replace(VARIES, "*"), port, what)
