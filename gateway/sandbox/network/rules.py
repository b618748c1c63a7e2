"""Decides one child's connections and DNS queries by its `sandbox.network`."""

import ipaddress
import json
from collections.abc import Iterable, Iterator

from gateway.base.addresses import is_public
from gateway.base.cache import Cache
from gateway.config.destinations import ANYWHERE, NOWHERE, PUBLIC, Destination, IpAddress, host_and_port
from gateway.config.sandbox import SandboxSettings
from gateway.sandbox.denials import Denial
from gateway.sandbox.network import this_host
from gateway.sandbox.network.endpoints import SocketAddress
from gateway.sandbox.network.reserved import RESERVED
from gateway.sandbox.network.served import ServedCallers

MAX_ANSWERS = 2048
ANSWER_SECONDS = 7 * 86400
"""Programs keep using an address long after its time to live."""

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Link-local addresses, and the metadata services that AWS, Google, Alibaba and Azure have elsewhere.
_ONLY_WHEN_LISTED = [
    ipaddress.ip_network(text)
    for text in (
        *("169.254.0.0/16", "fe80::/10"),
        *("fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254", "100.100.100.200", "168.63.129.16"),
    )
]


class NetworkRules:
    """The destinations of one child, and the DNS answers that it has had. Only its supervisor uses it."""

    def __init__(
        self, sandbox: SandboxSettings, named_in_urls: Iterable[Destination], served: ServedCallers
    ) -> None:
        self.served = served
        self.may_listen = sandbox.network != NOWHERE
        self._listed = listed = sandbox.destinations
        self._allowed = [*listed, *named_in_urls] if PUBLIC in listed else list(listed)
        self._answers: Cache[tuple[Destination, IpAddress], bool] = Cache(MAX_ANSWERS)
        """Each allowed name with the addresses that it has resolved to."""
        self._names: Cache[IpAddress, str] = Cache(MAX_ANSWERS)
        """The name by which the child last found each address, for reports."""

    def check_name(self, name: str) -> Denial | None:
        """Returns None if the child may look this name up."""
        if any(each.kind in ("anywhere", "public", "port") for each in self._listed):
            return None
        spellings = list(_without_search_domains(name))
        if any(each.matches_name(spelling) for each in self._allowed for spelling in spellings):
            return None
        return self._denial("resolve", spellings[-1], spellings[-1])

    def note_answer(self, name: str, addresses: list[IpAddress]) -> None:
        """Takes note of a name server's answer, before the child gets it."""
        for spelling in _without_search_domains(name):
            RESERVED.note_answer(spelling, addresses)
            matching = [each for each in self._allowed if each.matches_name(spelling)]
            for address in addresses:
                self._names.put(address, name, ANSWER_SECONDS)
                for destination in matching:
                    self._answers.put((destination, address), True, ANSWER_SECONDS)

    def check_peer(self, peer: SocketAddress) -> Denial | None:
        """Returns None if the child may connect or send to this peer. It may wait for DNS."""
        # A NAT64 gateway would pass the connection on to the IPv4 address at the end of this one.
        final = ipaddress.IPv4Address(peer.address.packed[-4:]) if peer.address in _NAT64 else peer.address
        name = self._names.get(peer.address)
        target = host_and_port(name, peer.port) if name else str(peer)
        self.served.wait_for_lookups()
        for address in {peer.address, final}:
            if service := RESERVED.find(SocketAddress(address, peer.port), self.served.tenant):
                return Denial.final("connect", target, f"That is {service}")
        candidates = [each for each in self._allowed if each.port in (None, peer.port)]
        if special := next((network for network in _ONLY_WHEN_LISTED if final in network), None):
            # Neither a name, which someone else's DNS controls, nor a wider range will do.
            ranges = (each.network for each in self._listed if each in candidates and each.network)
            if any(final in network and network.prefixlen >= special.prefixlen for network in ranges):
                return None
            return self._denial("connect", target, str(SocketAddress(final, peer.port)))
        if any(self._covers(each, peer.address) for each in candidates):
            return None
        # The child may have found a name in /etc/hosts, with no query that we could see.
        names = {each.name for each in candidates if each.name and not each.name.startswith("*.")}
        if any(peer.address in addresses for addresses in this_host.resolve(names).values()):
            return None
        return self._denial("connect", target, target)

    def check_local(self, local: SocketAddress) -> Denial | None:
        """Returns None if the child may have this TCP port. At a service's, it could pose as that service."""
        if service := RESERVED.find(SocketAddress(this_host.LOOPBACK, local.port), self.served.tenant):
            return Denial.final("listen", str(local), f"That is {service}")
        return None

    def _covers(self, destination: Destination, address: IpAddress) -> bool:
        if destination.kind == "public":
            # This host's own public address leads to services that a firewall hides from the internet.
            return is_public(str(address)) and not this_host.is_own(address)
        if destination.kind == "name":
            return bool(self._answers.get((destination, address)))
        if destination.network is not None:
            return address in destination.network
        return destination.kind in ("anywhere", "port")

    def _denial(self, kind: str, target: str, needed: str) -> Denial:
        items = ["0.0.0.0/0", "::/0"] if ANYWHERE in self._listed else [str(each) for each in self._listed]
        written = [item if item == "public" or item.isdigit() else json.dumps(item) for item in items]
        line = f"network: [{', '.join([*written, json.dumps(needed)])}]"
        return Denial(kind, target, "network", needed, f"To allow it, write `{line}` in its `sandbox`")


def _without_search_domains(name: str) -> Iterator[str]:
    """Yields a query's name, and what the program asked for if its resolver has added a search domain."""
    yield name
    for domain in sorted(this_host.resolver_settings().search_domains, key=len):
        if name.endswith(f".{domain}"):
            yield name.removesuffix(f".{domain}")
