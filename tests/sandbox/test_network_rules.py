"""The rules on addresses and names, as text. Nothing here opens a socket or asks a name server."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.base.cache import Cache
from gateway.config.destinations import Destination
from gateway.config.reader import ConfigError
from gateway.config.sandbox import SandboxSettings
from gateway.ops.check import check_config
from gateway.policy.policies import Policies
from gateway.sandbox.network import dns, this_host
from gateway.sandbox.network.endpoints import SocketAddress, plain_address
from gateway.sandbox.network.reserved import RESERVED
from gateway.sandbox.network.rules import NetworkRules
from gateway.sandbox.network.served import ServedCallers
from gateway.sandbox.network.urls import VARIES, destinations_in
from tests.sandbox.hosting import ALICE, BOB, probe, put

PUBLIC = ("93.184.216.34", "::ffff:93.184.216.34", "2606:4700::1", "64:ff9b::5db8:d822")
PRIVATE = (
    "10.0.0.1",
    "172.16.0.1",
    "192.168.1.1",
    "100.64.0.1",
    "fd12::1",
    "::ffff:10.0.0.1",
    "64:ff9b::a00:1",
)
ODD = ("224.0.0.251", "255.255.255.255", "ff02::1", "2002:a00:1::", "::10.0.0.1", "0.1.2.3")
METADATA = ("169.254.169.254", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "fe80::1", "fd00:ec2::254")


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """What names resolve to. A test may add to it."""
    known = {}

    def addresses_of(name):
        return [plain_address(each) for each in known.get(name, ())]

    monkeypatch.setattr(this_host, "addresses_of", addresses_of)
    monkeypatch.setattr(RESERVED, "_resolved", Cache(100))
    monkeypatch.setattr(RESERVED, "_last_answers", {})
    monkeypatch.setattr(RESERVED, "_by_source", {})
    monkeypatch.setattr(this_host, "resolve", lambda asked: {name: addresses_of(name) for name in asked})
    monkeypatch.setattr(this_host, "own_networks", lambda: [Destination.parse("93.184.216.1").network])
    found = this_host.ResolverSettings(frozenset(), ("svc.cluster.local", "cluster.local"))
    monkeypatch.setattr(this_host, "resolver_settings", lambda: found)
    return known


def rules(*items, urls="", caller=None, is_shared=False):
    parsed = tuple(map(Destination.parse, items))
    network = parsed[0] if len(parsed) == 1 else parsed
    served = ServedCallers(is_shared=is_shared)
    if caller:
        served.add(caller)
    return NetworkRules(SandboxSettings(network=network), destinations_in(urls), served)


def allowed(network, addresses, port=443):
    return [each for each in addresses if not network.check_peer(SocketAddress(plain_address(each), port))]


def test_public_allows_only_public_addresses_that_are_not_this_hosts():
    assert allowed(rules("public"), (*PUBLIC, *PRIVATE, *ODD, *METADATA, "93.184.216.1")) == [*PUBLIC]


@pytest.mark.parametrize("items", [["true"], ["443"], ["0.0.0.0/0", "::/0"]])
def test_wide_settings_leave_out_link_local_and_metadata_addresses(items):
    assert allowed(rules(*items), (*PUBLIC, *PRIVATE, *METADATA)) == [*PUBLIC, *PRIVATE]


def test_a_link_local_address_is_allowed_only_by_listing_it():
    address = METADATA[0]
    by_name = rules("public", "metadata.example", urls=f"https://{address}/")
    by_name.note_answer("metadata.example", [plain_address(address)])
    assert by_name.check_peer(SocketAddress(plain_address(address), 443)).value == f"{address}:443"
    assert allowed(rules(f"{address}:443"), METADATA) == [*METADATA[:3]]
    assert allowed(rules(f"{address}:80"), METADATA) == []


def test_a_name_allows_the_addresses_that_it_resolved_to_at_its_own_port():
    network = rules("*.slack.com:443", "db")
    for name, address in (
        ("a.b.slack.com", PUBLIC[0]),
        ("db.svc.cluster.local", PRIVATE[0]),
        ("x.y", PUBLIC[2]),
    ):
        network.note_answer(name, [plain_address(address)])
    assert allowed(network, (*PUBLIC, *PRIVATE)) == [*PUBLIC[:2], PRIVATE[0], PRIVATE[5]]
    assert allowed(network, PUBLIC, 80) == []


def test_only_listed_names_resolve():
    network = rules("api.github.com", "*.slack.com:443", "10.1.0.0/16")
    for name in ("api.github.com", "a.slack.com", "api.github.com.svc.cluster.local"):
        assert network.check_name(name) is None
    for name in ("github.com", "x.api.github.com", "slack.com", "notslack.com", "a.slack.com.evil.example"):
        assert network.check_name(name).target == name
    assert network.check_name("other.example.svc.cluster.local").target == "other.example"
    for item in ("public", "true", "443"):
        assert rules(item).check_name("other.example") is None


async def test_a_backend_whose_host_holds_a_claim_is_reserved_once_its_name_is_resolved(host):
    host.configure(probe(), others={"crm": {"url": "https://{tenant}.crm.example/mcp"}})
    network = rules("true")
    network.note_answer("globex.crm.example", [plain_address(PRIVATE[0])])
    assert allowed(network, PRIVATE[:2]) == [PRIVATE[1]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql+psycopg://a:p@ss@DB.internal/x", ["db.internal:5432"]),
        ("jdbc:sqlserver://db:1444;user=a", ["db:1444"]),
        ("mongodb://a:1,b/x", ["a:1", "b:27017"]),
        ("--url=http://[::1]:3000 wss://a.example", ["[::1]:3000", "a.example:443"]),
        (f"redis://:{VARIES}@cache/{VARIES}", ["cache:6379"]),
        (f"http://{VARIES} http://a{VARIES} http://a:{VARIES} http://a:1{VARIES} http://a@{VARIES}", []),
        ("file:///etc/passwd unknown://host http://*.example.com", []),
    ],
)
def test_the_hosts_of_urls(text, expected):
    assert [str(each) for each in destinations_in(text)] == expected


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ("public", ["public"]),
        (False, []),
        ("API.Example.com.", ["api.example.com"]),
        ([443, "*.a.com:1", "10.0.0.0/8:22", "::1"], ["443", "*.a.com:1", "10.0.0.0/8:22", "::1"]),
        (["[fd00::/8]:80", "::ffff:10.0.0.0/104"], ["[fd00::/8]:80", "10.0.0.0/8"]),
    ],
)
async def test_the_setting_as_it_is_typed(host, network, expected):
    host.configure(probe(sandbox={"network": network}))
    assert [str(each) for each in host.settings.backends["one"].sandbox.destinations] == expected


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("https://a.example", "not a URL"),
        ("a.example:0", "1 to 65535"),
        ("*", "not a host"),
        ("a.*.example", "not a host"),
        ("10.0.0.1/8", "host bits"),
        ("bücher.example", "ASCII form"),
        (True, "cannot be items"),
    ],
)
async def test_a_mistaken_item_is_a_load_error(host, item, message):
    with pytest.raises(ConfigError, match=message):
        host.configure(probe(sandbox={"network": [item]}))


HEADER = b"id\1\0\0\1\0\0\0\0\0\1"


def test_a_forwarded_query_carries_nothing_but_its_name_and_type():
    query = dns.Query.parse(HEADER + b"\1A\7eXample\0\0\1\0\1" + b"smuggled")
    assert query.name == "a.example"
    assert query.encode_afresh(b"no").startswith(b"no" + HEADER[2:] + b"\1a\7example\0\0\1\0\1")
    assert b"smuggled" not in query.encode_afresh(b"no")
    assert dns.Query.parse(HEADER + b"\x09a.example\0\0\1\0\1") is None


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=60))
def test_any_bytes_are_read_without_an_error(tail):
    parsed = dns.Query.parse(HEADER + tail)
    assert parsed is None or tail.startswith(parsed.question)
    query = dns.Query.parse(HEADER + b"\1a\0\0\1\0\1")
    assert len(query.addresses_in(b"id\x81\0\0\1\xff\xff\0\0\0\0" + query.question + tail)) <= len(tail) // 15


@pytest.mark.parametrize(("network", "must_be_added"), [("public", True), (["proxy.internal"], False)])
async def test_check_warns_of_a_proxy(host, network, must_be_added):
    env = {"HTTPS_PROXY": "http://name:password@proxy.internal:3128", "NO_PROXY": "db:1"}
    host.configure(probe(env=env, sandbox={"network": network}))
    (host.folder / "policies").mkdir()
    report = check_config(host.settings, Policies.load(host.settings), {}, [])
    (warning,) = (finding.text for finding in report.findings if "proxy" in finding.text)
    assert "bypasses the sandbox's rules on hosts" in warning
    assert ('add "proxy.internal:3128"' in warning) == must_be_added


async def test_a_templated_backend_is_reserved_before_any_child_looks_it_up(host, names):
    own, named, wildcard, unrelated = (f"93.184.217.{number}" for number in range(4))
    names |= {
        "globex.crm.example": [own],
        "acme.crm.example": [named],
        "no-such-caller.crm.example": [wildcard],
    }
    host.configure(
        probe(),
        others={"crm": {"url": "https://{tenant}.crm.example/mcp"}},
        issuers=[{"issuer": "http://127.0.0.1:1", "tenant": "acme"}],
    )
    bobs = rules("public", caller=BOB)
    assert allowed(bobs, [own]) == []
    await RESERVED.callers_backends.refresh()
    for network in (bobs, rules("public")):
        assert allowed(network, (own, named, wildcard, unrelated)) == [unrelated]
    assert allowed(bobs, [own], 80) == [own]

    names["globex.crm.example"] = [unrelated]
    await RESERVED.callers_backends.refresh()
    assert allowed(bobs, (own, unrelated)) == []
    host.configure(probe(), others={"crm": {"url": "https://{tenant}.moved.example/mcp"}})
    assert allowed(bobs, [own]) == [own]


async def test_a_tenant_that_may_run_its_hosts_dns_cannot_close_a_public_site_to_others(host, names):
    put(host.folder / "hosts/acme", "mcp.acme.example")
    names["mcp.acme.example"] = [PUBLIC[0], PRIVATE[0]]
    host.configure(probe(), others={"crm": {"url": "https://${file:hosts/{tenant}}/mcp"}})
    addresses = (PUBLIC[0], PRIVATE[0], PRIVATE[1])
    assert allowed(rules("true", caller=ALICE), addresses) == [PRIVATE[1]]
    assert allowed(rules("true", caller=BOB, is_shared=True), addresses) == [PRIVATE[1]]
    bobs = rules("true", caller=BOB)
    bobs.note_answer("db", [plain_address(PRIVATE[1])])
    assert allowed(bobs, addresses) == [PUBLIC[0], PRIVATE[1]]


async def test_a_backend_whose_name_stops_resolving_keeps_its_last_address(host, names):
    names["crm.example"] = [PRIVATE[0]]
    host.configure(probe(), others={"crm": {"url": "https://crm.example/mcp"}})
    await RESERVED._look_up_all()
    names.clear()
    RESERVED._resolved.clear()  # As after an hour.
    assert allowed(rules("true"), PRIVATE[:2]) == [PRIVATE[1]]
