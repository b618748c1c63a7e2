"""What this host knows of the network: its own addresses, its name servers, and what names resolve to.

All of it may block, so it is for a supervisor's thread. Answers are cached for the whole process.
"""

import ipaddress
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, wraps
from pathlib import Path
from typing import NamedTuple, TypeVar

from gateway.base.cache import Cache
from gateway.config.destinations import IpAddress, IpNetwork
from gateway.sandbox.network.endpoints import plain_address

T = TypeVar("T")

FILE_SECONDS = 2
LOOKUP_SECONDS = 10
"""How long the answer for a name is used."""
LOOKUP_TIMEOUT = 5
MAX_LOOKUPS = 4096
LOOPBACK = plain_address("127.0.0.1")

_lookups: Cache[str, Future[list[IpAddress]]] = Cache(MAX_LOOKUPS)
_lookups_lock = threading.Lock()


def _cached_briefly(read: Callable[[], T]) -> Callable[[], T]:
    latest: list[tuple[float, T]] = []

    @wraps(read)
    def cached() -> T:
        if not latest or time.monotonic() - latest[0][0] > FILE_SECONDS:
            latest[:] = [(time.monotonic(), read())]
        return latest[0][1]

    return cached


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except FileNotFoundError:
        return ""


@_cached_briefly
def own_networks() -> list[IpNetwork]:
    """The addresses that lead to this host itself."""
    routes = _text_of("/proc/net/fib_trie")
    ipv4 = re.findall(r"-- ([0-9.]+)\n(?: +/.*\n)*? +(/[0-9]+) host LOCAL", routes)
    ipv6 = re.findall(r"(?m)^[0-9a-f]{32}", _text_of("/proc/net/if_inet6"))
    return [
        *(ipaddress.ip_network(address + length) for address, length in set(ipv4)),
        *(ipaddress.ip_network(bytes.fromhex(address)) for address in ipv6),
    ]


def is_own(address: IpAddress) -> bool:
    return address.is_loopback or address.is_unspecified or any(address in own for own in own_networks())


def as_one_address(address: IpAddress) -> IpAddress:
    """Returns 127.0.0.1 for any address of this host, since a service may listen on them all."""
    return LOOPBACK if is_own(address) else address


class ResolverSettings(NamedTuple):
    """What /etc/resolv.conf tells a child's resolver."""

    servers: frozenset[IpAddress]
    search_domains: tuple[str, ...]


@_cached_briefly
def resolver_settings() -> ResolverSettings:
    text = _text_of("/etc/resolv.conf").lower()
    servers = set()
    for server in re.findall(r"(?m)^nameserver[ \t]+([^\s#;]+)", text):
        try:
            servers.add(plain_address(server))
        except ValueError:
            continue  # Resolvers skip such a line too.
    domains = " ".join(re.findall(r"(?m)^(?:search|domain)[ \t]+([^#;\n]*)", text)).split()
    # Resolvers use the host's own domain if the file names none.
    domains = domains or socket.gethostname().lower().split(".", 1)[1:]
    return ResolverSettings(frozenset(servers or [LOOPBACK]), tuple(each.strip(".") for each in domains))


def resolve(names: Iterable[str]) -> dict[str, list[IpAddress]]:
    """Looks up names side by side. One that does not resolve in time has no addresses."""
    lookups = {name: _lookup(name) for name in names}
    wait(lookups.values(), LOOKUP_TIMEOUT)
    return {name: lookup.result() if lookup.done() else [] for name, lookup in lookups.items()}


def _lookup(name: str) -> Future[list[IpAddress]]:
    with _lookups_lock:
        lookup = _lookups.get(name)
        if lookup is None:
            lookup = _resolvers().submit(addresses_of, name)
            _lookups.put(name, lookup, LOOKUP_SECONDS)
        return lookup


@cache
def _resolvers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(16, "resolver")


def addresses_of(name: str) -> list[IpAddress]:
    if name == "localhost" or name.endswith(".localhost"):
        # Many programs take this for granted, whatever /etc/hosts says (RFC 6761).
        return [LOOPBACK, plain_address("::1")]
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [plain_address(str(entry[4][0])) for entry in found]
