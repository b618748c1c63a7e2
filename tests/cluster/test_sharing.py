"""What replicas share, and what they leave in Redis."""

import asyncio
import re
import subprocess

import pytest

from tests.support.calls import ECHO, LONG, pid_of, retry
from tests.support.clients import EVERYTHING
from tests.support.redis import PASSWORD, QUOTED
from tests.support.waiting import eventually, free_port


async def test_limits_hold_exactly_under_a_race(backend, start_cluster):
    server = await backend("modern", "http")
    limits = {"user_rate": "50/day", "user_concurrency": 200, "tenant_rate": "9000/day"}
    cluster = await start_cluster(
        {"b": server}, limits=limits, tenants={"narrow": {"limits": {"tenant_concurrency": 7}}}
    )
    client = await cluster.client()
    answers = await asyncio.gather(*(client.call("echo") for _ in range(150)))
    assert sorted(answer.status for answer in answers) == [200] * 50 + [429] * 100
    assert len(server.calls()) == 50

    clients = [await cluster.client(user=f"user{n}", tenant="narrow") for n in range(3)]
    running = await asyncio.gather(*(each.begin("tools/call", LONG) for each in clients * 10))
    assert sorted(answer.status for answer in running) == [200] * 7 + [429] * 23


async def test_one_child_serves_both_replicas_unless_it_may_be_replicated(backend, start_cluster):
    single, copied = (
        await backend("legacy", isolation="shared"),
        await backend(isolation="shared", prefix="c_", replicate=True),
    )
    web = await backend("modern", "http", prefix="w_", isolation="shared")
    cluster = await start_cluster({"single": single, "copied": copied, "web": web})
    client = await cluster.client()
    assert len({(await client.call("c_whoami")).value["pid"] for _ in range(4)}) == 2
    assert [(await client.call("w_echo")).value for _ in range(4)] == [{}] * 4
    forwarded = await cluster.metric("mcp_gateway_forwarded_total")
    assert [(await client.call("w_echo")).value for _ in range(4)] == [{}] * 4
    assert await cluster.metric("mcp_gateway_forwarded_total") == forwarded
    assert len(set(await asyncio.gather(*(pid_of(client) for _ in range(8))))) == 1
    assert len(single.events("started")) == 1
    for _ in range(2):
        assert (await client.call("big", {"size": 3_000_000})).text == "x" * 3_000_000


async def test_sessions_approvals_and_pages_survive_a_restart_of_all_and_lie_sealed(backend, start_cluster):
    policy = {
        "tools": {
            "echo": {"confirm": True},
            "big": {"output_size": "2KiB", "overflow": "page"},
            "*": "allow",
        },
        "resources": {"*": "allow"},
    }
    cluster = await start_cluster({"b": await backend("legacy")}, {"b": policy})
    legacy, modern = await cluster.client("legacy"), await cluster.client(capabilities=EVERYTHING)
    with cluster.redis.client.monitor() as monitor:
        await legacy.rpc("resources/subscribe", {"uri": "test://public"})
        approval = retry(ECHO, await modern.rpc("tools/call", ECHO))
        for _ in range(2):
            cut = await modern.call("big", {"size": 500, "letter": "private "})
        cluster.redis.client.echo("the end")
        written = []
        while "the end" not in (command := monitor.connection.read_response(disable_decoding=True).decode()):
            written.append(command)
    assert any("RPUSH" in command for command in written)
    for text in ("private", "test://public", legacy.token[-20:], modern.token[-20:]):
        assert not any(text in command for command in written)
    keys = cluster.redis.client.keys()
    assert all(key.startswith(b"mcp-gateway:1:") for key in keys)
    assert all(cluster.redis.client.pttl(key) != -1 for key in keys if b":value:" in key or b":rate:" in key)

    assert await cluster.stop() == 0
    await cluster.start()
    stream = await legacy.listen()
    await legacy.call("update", {"uri": "test://public"})
    await eventually(lambda: stream.params("notifications/resources/updated"))
    assert (await modern.rpc("tools/call", approval)).value == ECHO["arguments"]
    assert (await modern.rpc("tools/call", approval)).error["code"] == -32602
    cursor = re.search(r'cursor \\?"([0-9a-f-]+)', cut.raw.decode())[1]
    for _ in range(2):
        assert "private" in (await modern.call("read_more", {"cursor": cursor})).text


@pytest.fixture
def certificate(tmp_path):
    files = {"cert": str(tmp_path / "redis.crt"), "key": str(tmp_path / "redis.key")}
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=redis"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", files["key"], "-out", files["cert"]], check=True, capture_output=True
    )
    return files | {"ca": files["cert"]}


def queues_of_heartbeats(server):
    """Each replica's has a client of its own, which must find and trust Redis as the store's does."""
    return sum(client["cmd"] == "blpop" for client in server.client.client_list())


async def test_tls_with_a_private_authority(backend, start_cluster, redis_server, certificate):
    port = free_port()
    server = await redis_server(
        f"tls-port {port}",
        *(
            f"tls-{name}-file {certificate[key]}"
            for name, key in (("cert", "cert"), ("key", "key"), ("ca-cert", "ca"))
        ),
    )
    url = f"rediss://:{QUOTED}@127.0.0.1:{port}"
    cluster = await start_cluster({"b": await backend()}, redis={"url": url, "tls": certificate})
    assert (await (await cluster.client("legacy")).call("echo")).value == {}
    await eventually(lambda: queues_of_heartbeats(server) == 2)
    untrusting = cluster.replicas[0]
    await untrusting.stop()
    cluster.config["redis"] = url
    cluster.write_config()
    starting = asyncio.create_task(untrusting.start())  # It is never ready, since it knows no revocations.
    await eventually(lambda: "certificate verify failed" in untrusting.log)
    starting.cancel()
    assert QUOTED not in untrusting.log


async def test_sentinel_fails_over(backend, start_cluster, redis_server):
    master = await redis_server("repl-diskless-sync-delay 0")
    second = await redis_server(f"replicaof 127.0.0.1 {master.port}", f'masterauth "{PASSWORD}"')
    await eventually(lambda: second.client.info("replication")["master_link_status"] == "up")
    watching = [
        f"monitor Main 127.0.0.1 {master.port} 1",
        f'auth-pass Main "{PASSWORD}"',
        "down-after-milliseconds Main 1500",
    ]
    sentinel = await redis_server(*(f"sentinel {line}" for line in watching), sentinel=True)
    addresses = [f"127.0.0.1:{free_port()}", f"127.0.0.1:{sentinel.port}"]
    redis = {"url": f"redis://:{QUOTED}@Main/2", "sentinels": addresses, "sentinel_password": PASSWORD}
    cluster = await start_cluster({"b": await backend()}, redis=redis)
    await cluster.reaches("mcp_gateway_redis_up", 2)
    client = await cluster.client("legacy")
    pid = await pid_of(client)
    master.kill()
    await cluster.reaches("mcp_gateway_redis_up", 0)
    await cluster.reaches("mcp_gateway_redis_up", 2)
    assert [await pid_of(client) for _ in range(2)] == [pid, pid]
    await eventually(lambda: queues_of_heartbeats(second) == 2)


async def test_a_changed_rate_holds_at_once_and_no_limit_is_too_large(backend, start_cluster):
    limits = {"user_rate": "1/day"}
    cluster = await start_cluster({"b": await backend("modern", "http")}, limits=limits)
    client = await cluster.client()
    assert [(await client.call("echo")).status for _ in range(2)] == [200, 429]
    limits |= {"user_rate": "3/hour"}
    await cluster.reloading(cluster.write_config)
    assert [(await client.call("echo")).status for _ in range(4)] == [200, 200, 200, 429]
    most = 10**15 - 1
    limits |= {"user_sessions": most, "user_concurrency": most, "session_idle": f"{most}d"}
    limits |= {"tenant_rate": f"{most}/ms", "user_rate": f"4/{most}d"}
    await cluster.reloading(cluster.write_config)
    client = await cluster.client("legacy")
    assert [(await client.call("echo")).status for _ in range(4)] == [200, 200, 200, 429]
    assert await cluster.metric("mcp_gateway_redis_errors_total") == 0


async def test_a_task_hides_its_secrets_from_a_replica_that_never_sent_them(backend, start_cluster):
    old, new = "x8Kq2Zp0aB7mN4vC9dL1", "y9Lr3Aq1bC8nO5wD0eM2"
    tasks = {"extensions": {"io.modelcontextprotocol/tasks": {}}}

    def policy(variable):
        status = {"properties": {"api_key": {"set": f"${{{variable}}}"}}}
        return {"tools": {"begin_task": {"arguments": {"status": status}}, "echo": "allow"}}

    server = await backend("modern", "http", quirks={"capabilities": tasks}, auth={"type": "assertion"})
    cluster = await start_cluster({"b": server}, {"b": policy("OLD")}, env={"OLD": old, "NEW": new})
    first, second = [await replica.client(capabilities=tasks) for replica in cluster.replicas]
    await first.call("echo")
    [sent] = [each for each in server.journal() if each.get("message", {}).get("method") == "tools/call"]
    assertion = sent["headers"]["Authorization"]  # Each replica signs one of its own.
    begun = await first.call("begin_task", {"status": {"status": "working", "printed": assertion}})
    task = {"taskId": begun.result["taskId"]}
    await cluster.reloading(lambda: cluster.write_policy("b", policy("NEW")))
    status = (await second.rpc("tasks/get", task)).result
    assert status["api_key"] == "[redacted]"
    assert status["printed"].endswith("[redacted]")
    assert assertion.rpartition(".")[2] not in status["printed"]
    assert (await first.rpc("tasks/get", task)).result["printed"] == "[redacted]"


async def test_a_secret_that_a_rule_set_is_redacted_after_a_reload_has_replaced_it(backend, start_cluster):
    old, new = "x8Kq2Zp0aB7mN4vC9dL1", "y9Lr3Aq1bC8nO5wD0eM2"

    def policy(variable):
        params = {"message": "?", "requestedSchema": {"type": "object"}, "api_key": f"${{{variable}}}"}
        question = {"method": "elicitation/create", "params": params}
        return {"tools": {"ask": {"arguments": {"rounds": {"set": [[question]]}}}, "echo": "allow"}}

    async def rotate_and_answer(question):
        await cluster.reloading(lambda: cluster.write_policy("b", policy("NEW")))
        return {"action": "accept", "printed": old}  # The backend repeats this in its result.

    cluster = await start_cluster({"b": await backend()}, {"b": policy("OLD")}, env={"OLD": old, "NEW": new})
    client = await cluster.client(capabilities=EVERYTHING)
    client.answerer = rotate_and_answer
    # The second round goes to the replica that never sent the old secret.
    assert (await client.call("ask")).value == [[{"action": "accept", "printed": "[redacted]"}]]
    for _ in cluster.replicas:
        assert (await client.call("echo", {"printed": old})).value == {"printed": "[redacted]"}
