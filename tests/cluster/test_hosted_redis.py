"""Redis as services offer it: as a cluster, without some commands, and with a fixed eviction policy."""

import asyncio
import sys

import pytest

from gateway.base.sealing import Sealer
from gateway.cluster.messages import LogLevelSet
from gateway.cluster.redis import store as redis
from gateway.cluster.redis.location import Location
from gateway.cluster.store import StoreDown
from gateway.config.redis import RedisSettings
from tests.support.calls import pid_of
from tests.support.cluster import SECRET
from tests.support.gateway import ROOT, Gateway
from tests.support.redis import PASSWORD
from tests.support.waiting import eventually, free_port

ALL_SLOTS = (0, 16383)
PROBE = ROOT / "tests" / "sandbox" / "probe.py"


@pytest.fixture
async def open_store(monkeypatch):
    monkeypatch.setattr(redis, "BEAT_SECONDS", 0.05)
    opened = []

    async def make(server, **settings):
        opened.append(redis.RedisStore(RedisSettings(url=server.url, **settings), Sealer([SECRET])))
        await opened[-1].start()
        return opened[-1]

    yield make
    for store in opened:
        await store.close()


def cluster_command(node, *words):
    return node.client.execute_command("CLUSTER", *words)


@pytest.fixture
async def redis_cluster(redis_server):
    """Its first node has every slot."""

    async def make(size):
        nodes, bus_ports = [], [free_port() for _ in range(size)]
        for port in bus_ports:
            lines = ("cluster-enabled yes", f"cluster-port {port}", f'masterauth "{PASSWORD}"')
            nodes.append(await redis_server(*lines, 'rename-command MEMORY ""', "repl-diskless-sync-delay 0"))
        cluster_command(nodes[0], "ADDSLOTSRANGE", *ALL_SLOTS)
        for node in nodes[1:]:
            cluster_command(node, "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        await eventually(lambda: all(b"cluster_state:ok" in cluster_command(node, "INFO") for node in nodes))
        return nodes

    return make


async def test_replicas_share_a_child_and_a_revocation_on_a_cluster(backend, start_cluster, redis_cluster):
    owner, other = await redis_cluster(2)
    cluster = await start_cluster({"b": await backend("legacy")}, redis=other.url)
    first, second = [await replica.client("legacy") for replica in cluster.replicas]
    assert await pid_of(first) == await pid_of(second)
    # Each replica waits on its inbox, and has heartbeats queued.
    await eventually(lambda: owner.client.info("clients")["blocked_clients"] == 4)
    revoked = await asyncio.to_thread(cluster.run, "revoke", "--tenant", "acme", "--user", "alice", "--force")
    assert revoked.returncode == 0, revoked.stderr
    assert owner.client.exists("mcp-gateway:1:{mcp-gateway}:table:revocations")
    assert (await second.rpc("tools/list")).status == 401
    assert await cluster.metric("mcp_gateway_redis_errors_total") == 0


async def test_a_failover_is_followed_even_if_the_configured_node_is_the_one_that_died(
    redis_cluster, open_store
):
    primary, standby = await redis_cluster(2)
    cluster_command(standby, "REPLICATE", cluster_command(primary, "MYID"))
    tagged = await open_store(primary, prefix="{own}")
    assert await tagged.table("t").swap("key", None, b"value")
    assert primary.client.exists("{own}:1:table:t")
    await eventually(lambda: len(cluster_command(primary, "SLOTS")[0]) == 4)

    store = await open_store(primary)
    assert {address.port for address in store.addresses()} == {primary.port, standby.port}
    table, epoch = store.table("t"), store.epoch
    assert await table.swap("key", None, b"value")
    await eventually(lambda: any(key.endswith(b"}:table:t") for key in standby.client.keys("*")))
    primary.kill()
    cluster_command(standby, "FAILOVER", "TAKEOVER")
    await eventually(lambda: store.up and store.epoch != epoch)
    assert await table.get("key") == b"value"


async def test_over_tls_a_node_at_the_configured_host_keeps_that_name():
    location = Location(RedisSettings(url="rediss://user:secret@localhost:10000"), 1)
    for host, expected in (("127.0.0.1", "localhost"), ("", "localhost"), ("192.0.2.1", "192.0.2.1")):
        assert (await location._settings_for(host, 8501)).url == f"rediss://user:secret@{expected}:8501"


async def test_a_child_reaches_no_node_of_the_cluster(start, redis_server, redis_cluster):
    (unnamed, named), unrelated = await redis_cluster(2), await redis_server()
    probe = {"command": sys.executable, "args": [str(PROBE)], "sandbox": {"network": True}}
    client = await (await start({"probe": probe}, redis=named.url, secret=SECRET)).client()
    for server, outcome in ((named, "EACCES"), (unnamed, "EACCES"), (unrelated, None)):
        code = f"socket.create_connection(('127.0.0.1', {server.port})).close()"
        assert (await client.call("probe_attempt", {"code": code})).value == outcome


async def test_a_full_redis_evicts_no_table_lease_or_message(redis_server, open_store):
    server = await redis_server("maxmemory-policy volatile-lru", "maxmemory 8mb")
    # As the first release leaves a table.
    server.client.hset("mcp-gateway:1:table:old", "key", "revoked")
    server.client.expire("mcp-gateway:1:table:old", 90 * 86400)
    sender, receiver = await open_store(server), await open_store(server)
    old, new = sender.table("old"), sender.table("new")
    await new.swap("key", None, b"marked")
    await sender.claim("lease")
    await eventually(lambda: server.client.ttl("mcp-gateway:1:table:old") == -1)
    levels = []
    receiver.events.subscribe(LogLevelSet, lambda message: levels.append(message.log_level))
    receiver._reading.cancel()
    await eventually(lambda: server.client.info("clients")["blocked_clients"] <= 3)
    sender.send(LogLevelSet(session="s", log_level="debug"), receiver.replica)
    await sender.put("pages", "first", b"value", 600, 1000)

    for number in range(300):
        await sender.put("pages", str(number), b"x" * 100_000, 600, 1000)
    assert server.client.info("stats")["evicted_keys"] > 200
    assert [
        key for key in server.client.keys("*") if server.client.ttl(key) > 0 and b"pages" not in key
    ] == []
    assert await old.get("key") == b"revoked"
    assert await new.get("key") == b"marked"
    assert await receiver.claim("lease") == sender.replica
    receiver._reading = asyncio.create_task(receiver._read_inbox())
    await eventually(lambda: levels == ["debug"])


async def test_a_dead_replica_leaves_no_keys(redis_server, open_store):
    server = await redis_server()
    survivor, victim = await open_store(server), await open_store(server)
    await victim.claim("lease")
    victim._reading.cancel()
    for _ in range(3):
        survivor.send(LogLevelSet(session="s", log_level="debug"), victim.replica)
    await survivor.get("any", "thing")
    victim._beating.cancel()
    victim._keepalive.close()
    server.client.zrem("mcp-gateway:1:replicas", victim.replica)
    await eventually(lambda: not server.client.keys(f"*{victim.replica}*"))
    assert not server.client.keys("*lease*")


async def test_messages_that_are_read_do_not_count_against_an_inbox(redis_server, open_store, monkeypatch):
    monkeypatch.setattr(redis, "MAX_INBOX", 10_000)
    server = await redis_server()
    sender, receiver = await open_store(server), await open_store(server)
    receiver._reading.cancel()
    await eventually(lambda: server.client.info("clients")["blocked_clients"] <= 3)
    inbox = f"mcp-gateway:1:inbox:{receiver.replica}"
    for number in range(50):
        sender.send(LogLevelSet(session="s" * 1000, log_level="debug"), receiver.replica)
        await sender.get("any", "thing")
        if number >= 3:  # The reader is always three messages behind.
            assert server.client.lpop(inbox)


async def test_a_redis_that_may_evict_anything_is_not_used_until_that_changes(redis_server, open_store):
    server = await redis_server("maxmemory-policy allkeys-lfu")
    store = await open_store(server)
    with pytest.raises(StoreDown):
        await store.table("t").swap("key", None, b"value")
    server.client.config_set("maxmemory-policy", "volatile-lru")
    await eventually(lambda: store.up)
    assert not store.is_unsafe


async def test_check_asks_the_node_of_a_cluster_that_holds_the_keys(redis_cluster, tmp_path):
    owner, named = await redis_cluster(2)
    gateway = Gateway(tmp_path / "gateway", {}, redis=named.url, secret=SECRET)
    await gateway.close()
    assert gateway.run("check", "--live").returncode == 0
    owner.client.config_set("maxmemory-policy", "allkeys-lru")
    refused = gateway.run("check", "--live")
    assert refused.returncode == 1
    assert "redis: error: its maxmemory-policy is allkeys-lru" in refused.stdout


async def test_serve_and_check_refuse_a_redis_that_may_evict_anything(redis_server, tmp_path):
    server = await redis_server("maxmemory-policy allkeys-lru")
    gateway = Gateway(tmp_path / "gateway", {}, redis=server.url, secret=SECRET)
    await gateway.close()
    refused = gateway.run("serve")
    assert refused.returncode != 0
    assert "redis: its maxmemory-policy is allkeys-lru" in refused.stderr
    assert "redis: error: its maxmemory-policy is allkeys-lru" in gateway.run("check", "--live").stdout
    server.client.config_set("maxmemory-policy", "volatile-lru")
    assert gateway.run("check", "--live").returncode == 0
    server.kill()
    unreachable = gateway.run("check", "--live")
    assert unreachable.returncode == 1
    assert "redis: error: " in unreachable.stdout
