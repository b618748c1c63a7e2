"""An instance lasts for as long as it may, and its user hears of it when it does not."""

import asyncio
import os
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest

from gateway.backends.call import Call
from gateway.backends.capacity import Capacity
from gateway.backends.legacy.parking import Parking
from gateway.backends.pool import InstancePool, SharedByPools
from gateway.backends.restart_file import RestartFile
from gateway.backends.secrets import BackendSecrets
from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.cluster.memory import MemoryStore
from gateway.config.settings import load_settings
from gateway.protocol.errors import Failure
from tests.support.calls import ASK, LONG, TASKS, YES, notice_in, pid_of, retry
from tests.support.clients import EVERYTHING
from tests.support.gateway import Gateway
from tests.support.waiting import eventually


async def change_backend(gateway, **keys):
    def change():
        gateway.config["backends"]["b"] |= keys
        gateway.write_config()

    await gateway.reloading(change)


async def test_keys_that_do_not_launch_take_effect_with_the_same_child(backend, start):
    gateway = await start({"b": await backend("legacy", max_instances=5)})
    alice, bob = [await gateway.client(user=user, capabilities=EVERYTHING) for user in ("alice", "bob")]
    pid = await pid_of(alice)
    await alice.call("add_tool", {"name": "hers"})

    keys = {"max_instances": 9, "start_timeout": "30s", "type": "stdio", "era": "legacy", "catalog": "user"}
    await change_backend(gateway, prefix="p_", relay=[], concurrency=1, **keys)
    assert "p_hers" in await alice.names()
    assert "p_hers" not in await bob.names()
    answer = await alice.call("p_whoami")
    assert answer.value["pid"] == pid
    assert notice_in(answer) == ""
    assert "does not relay" in (await alice.call("p_ask", ASK["arguments"])).text
    running = await alice.begin("tools/call", LONG | {"name": "p_sleep"})
    assert "backend concurrency" in (await bob.call("p_echo")).failure

    await change_backend(gateway, concurrency=9, rate="1/hour", idle="300ms")
    assert (await alice.call("p_whoami")).value["pid"] == pid
    assert "backend rate" in (await alice.call("p_echo")).failure
    running.abort()
    await eventually(lambda: not psutil.pid_exists(pid))


async def test_a_value_that_is_declared_secret_leaves_results_and_lists_with_the_same_child(backend, start):
    word = "marmalade-sandwich"
    tool = {"name": "told", "description": f"About {word}", "inputSchema": {"type": "object"}}
    gateway = await start({"b": await backend(tools=[tool], env={"TOPIC": word})})
    client = await gateway.client()
    before = (await client.call("whoami")).value
    assert before["env"]["TOPIC"] == word
    assert word.encode() in (await client.rpc("tools/list")).raw
    await change_backend(gateway, secrets={"TOPIC": True})
    after = (await client.call("whoami")).value
    assert after["pid"] == before["pid"]
    assert after["env"]["TOPIC"] == "[redacted]"
    assert word.encode() not in (await client.rpc("tools/list")).raw


async def test_a_task_is_followed_on_its_own_child_after_a_reload(backend, start):
    server = await backend(quirks={"capabilities": TASKS}, env={"STORE": "{data}/file"})
    gateway = await start({"b": server})
    client = await gateway.client(capabilities=TASKS)
    pid, status = await pid_of(client), {"status": "completed", "result": {"content": []}}
    task = {"taskId": (await client.call("begin_task", {"status": status})).result["taskId"]}
    await change_backend(gateway, env={"STORE": "{data}/other"})
    assert (await client.rpc("tasks/get", task)).result["status"] == "completed"
    assert await pid_of(client) != pid


async def test_a_revision_that_is_no_date_stays_out_of_the_log(backend, start):
    gateway = await start({"b": await backend("legacy", quirks={"version": "hunter2-xyzzy"})})
    assert "unavailable" in (await (await gateway.client()).call("echo")).failure
    await eventually(lambda: "names no revision" in gateway.log)
    assert "hunter2" not in gateway.log


async def test_each_early_end_is_told_once_and_an_idle_one_is_not(backend, start):
    gateway = await start({"b": await backend("legacy", max_instances=1)})
    alice = await gateway.client(capabilities=EVERYTHING)
    bob = await gateway.client("legacy", "bob")
    assert [notice_in(await client.call("echo")) for client in (alice, bob)] == ["", ""]
    logged = "user 'alice' of the tenant 'acme' is stopped early to stay within max_instances"
    await eventually(lambda: logged in gateway.log)
    # A question has no place for the notice, which waits for the result.
    asked = await alice.rpc("tools/call", ASK)
    assert "to make room" in notice_in(await alice.rpc("tools/call", retry(ASK, asked)))
    assert notice_in(await alice.call("echo")) == ""
    assert "to make room" in notice_in(await bob.call("echo"))

    os.kill(await pid_of(bob), signal.SIGKILL)
    await gateway.reaches("mcp_gateway_instance_ends_total", 1, cause="failed")
    assert "stopped unexpectedly" in notice_in(await bob.call("echo"))

    await change_backend(gateway, env={"NEW": "1"}, idle="300ms")
    assert "was restarted" in notice_in(await bob.call("echo"))
    await gateway.reaches("mcp_gateway_instances", 0)
    assert notice_in(await bob.call("echo")) == ""


async def test_the_notice_outlasts_the_cut_and_stays_outside_the_untrusted_frame(backend, start, era):
    policy = {"tools": {"big": {"output_size": "2KiB", "untrusted": True}, "*": "allow"}}
    client = await (await start({"b": await backend()}, {"b": policy})).client(era)
    await client.call("echo")
    await client.call("crash")
    answer = await client.call("big", {"size": 9000})
    assert "truncated" in answer.text
    assert notice_in(answer).startswith("[Notice from the gateway")
    assert len(answer.raw) < 2048 + 100


async def test_a_gateway_that_was_killed_tells_its_users_when_it_is_back(backend, start):
    gateway = await start({"b": await backend(isolation="shared")})
    alice, bob, carol = [await gateway.client(user=user) for user in ("alice", "bob", "carol")]
    for client in (alice, bob):
        await client.call("echo")
    gateway.process.kill()
    gateway.process.wait()
    await gateway.start()
    told = [bool(notice_in(await client.call("echo"))) for client in (alice, bob, carol, alice)]
    assert told == [True, True, False, False]


async def test_the_file_of_records_is_bounded_and_keeps_its_format(tmp_path):
    with closing(sqlite3.connect(tmp_path / "restarts.sqlite")) as database, database:
        database.execute("CREATE TABLE format_1 (shelf, key, value, expires, PRIMARY KEY (shelf, key))")
        database.execute("INSERT INTO format_1 VALUES ('other', 'key', x'31', 1e12)")
    records = RestartFile(tmp_path)
    for number, seconds in enumerate((60, 61, 62, -1)):
        await records.put("shelf", str(number), b"value", seconds, capacity=2)
    assert [await records.get("shelf", key) for key in "0123"] == [None, b"value", b"value", None]
    assert await records.get("other", "key") == b"1"


async def test_a_damaged_file_of_records_fails_no_call(backend, start):
    gateway = await start({"b": await backend()})
    (gateway.folder / "data" / "restarts.sqlite").write_text("not a database " * 100)
    assert (await (await gateway.client()).call("echo")).value == {}
    await eventually(lambda: "cannot be told of restarts" in gateway.log)


async def test_a_forgotten_http_session_is_told(backend, start):
    client = await (await start({"b": await backend("legacy", "http", quirks={"json": True})})).client()
    await client.call("forget")
    assert "was restarted" in notice_in(await client.call("echo"))


async def test_slots_and_notices_hold_across_replicas(backend, start_cluster):
    cluster = await start_cluster({"b": await backend("legacy", concurrency=1)})
    here, there = [await replica.client(capabilities=EVERYTHING) for replica in cluster.replicas]
    bob = await cluster.replicas[1].client(user="bob")
    pid = await pid_of(here)
    asked = await there.rpc("tools/call", ASK)
    assert "backend concurrency" in (await bob.call("echo")).failure
    await cluster.audited(user="bob", outcome="backend_concurrency", decision="deny")
    assert (await there.rpc("tools/call", retry(ASK, asked))).value == [[YES]]

    os.kill(pid, signal.SIGKILL)
    await cluster.reaches("mcp_gateway_instance_ends_total", 1, cause="failed")
    await here.rpc("prompts/get", {"name": "greet"})
    assert "stopped unexpectedly" in notice_in(await there.call("echo"))
    await cluster.replicas[0].stop()
    assert "was restarted" in notice_in(await there.call("echo"))


async def test_a_parked_call_keeps_its_slot_until_it_ends_in_any_way(backend, start):
    server = await backend("legacy", concurrency=1)
    gateway = await start({"b": server}, tenants={"hasty": {"limits": {"input_timeout": "300ms"}}})
    alice, bob = [await gateway.client(user=user, capabilities=EVERYTHING) for user in ("alice", "bob")]
    pid, asked = await pid_of(alice), await alice.rpc("tools/call", ASK)
    assert "backend concurrency" in (await bob.call("echo")).failure
    assert (await alice.rpc("tools/call", retry(ASK, asked))).value == [[YES]]

    await alice.rpc("tools/call", ASK)
    os.kill(pid, signal.SIGKILL)
    await gateway.reaches("mcp_gateway_instance_ends_total", 1, cause="failed")
    hasty = await gateway.client(tenant="hasty", capabilities=EVERYTHING)
    assert (await hasty.rpc("tools/call", ASK)).result["resultType"] == "input_required"
    await eventually(lambda: server.events("cancelled"))
    assert (await bob.call("echo")).value == {}


async def test_parked_calls_count_against_their_user_and_tenant(backend, start):
    limits = {"user_concurrency": 1, "tenant_concurrency": 2}
    gateway = await start({"b": await backend("legacy")}, limits=limits)
    alice, bob, carol = [await gateway.client(user=user, capabilities=EVERYTHING) for user in "abc"]
    asked = await alice.rpc("tools/call", ASK)
    assert "user concurrency" in (await alice.call("echo")).error["message"]
    assert (await bob.rpc("tools/call", ASK)).result["resultType"] == "input_required"
    assert "tenant concurrency" in (await carol.call("echo")).error["message"]
    assert (await alice.rpc("tools/call", retry(ASK, asked))).value == [[YES]]
    assert (await carol.call("echo")).value == {}


async def test_revocation_ends_children_sessions_and_parked_calls(backend, start):
    web = await backend("legacy", "http", prefix="web_")
    shared = await backend("legacy", "http", prefix="shared_", isolation="shared")
    gateway = await start({"b": await backend("legacy"), "web": web, "shared": shared})
    alice, bob = [await gateway.client(user=user, capabilities=EVERYTHING) for user in ("alice", "bob")]
    pids = [await pid_of(client) for client in (alice, bob)]
    await (await gateway.client("legacy")).rpc("resources/subscribe", {"uri": "test://public"})
    await alice.call("web_echo")
    await alice.call("shared_ask", ASK["arguments"])

    assert (
        await asyncio.to_thread(gateway.run, "revoke", "--tenant", "acme", "--user", "alice")
    ).returncode == 0
    await eventually(lambda: not psutil.pid_exists(pids[0]))
    await eventually(lambda: web.events("deleted") and shared.events("cancelled"))
    assert await pid_of(bob) == pids[1]
    await asyncio.to_thread(gateway.run, "revoke", "--tenant", "acme")
    await eventually(lambda: not psutil.pid_exists(pids[1]))


async def test_a_frozen_child_is_replaced_and_one_that_blocks_for_someone_is_not(backend, start):
    backends = {
        "shared": await backend("legacy", prefix=None, isolation="shared"),
        "own": await backend("modern", prefix=None),
        "busy": await backend("legacy", prefix=None, isolation="shared"),
    }
    policy = {"tools": {"echo": {"timeout": "700ms"}, "*": "allow"}}
    gateway = await start(backends, dict.fromkeys(backends, policy))
    alice, bob = [await gateway.client(user=user) for user in ("alice", "bob")]

    async def freeze(name):
        pid = (await alice.call(f"{name}_whoami")).value["pid"]
        os.kill(pid, signal.SIGSTOP)
        assert "took too long" in (await alice.call(f"{name}_echo")).failure

        async def served():
            answer = await alice.call(f"{name}_echo")
            return not answer.result.get("isError") and answer

        assert "stopped answering" in notice_in(await eventually(served))
        await eventually(lambda: not psutil.pid_exists(pid))

    async def block():
        pid = (await alice.call("busy_whoami")).value["pid"]
        blocking = await alice.begin("tools/call", LONG | {"name": "busy_block", "arguments": {"seconds": 6}})
        while not blocking.ended:
            await bob.call("busy_echo")
        assert blocking.text == "unblocked"
        assert (await bob.call("busy_whoami")).value["pid"] == pid

    await asyncio.gather(freeze("shared"), freeze("own"), block())


async def test_a_setting_that_only_looks_like_a_url_does_not_stop_a_start(backend, start):
    env = {"WEBHOOK_URL": "https://[your-host]/hook"}
    client = await (await start({"b": await backend(env=env)})).client()
    assert (await client.call("whoami")).value["env"].items() >= env.items()


async def test_an_unexpected_error_at_start_fails_the_call_and_frees_the_slot(backend, tmp_path, monkeypatch):
    files = Gateway(tmp_path / "gateway", {"b": await backend(max_instances=1)})
    await files.close()
    settings = load_settings(files.config_file)

    for_child = BackendSecrets.for_child

    def fail_for_alice(secrets, caller):
        if caller.user == "alice":
            raise ValueError("a fault in the gateway")
        return for_child(secrets, caller)

    monkeypatch.setattr(BackendSecrets, "for_child", fail_for_alice)
    shared = SharedByPools(
        MemoryStore(), Parking(), Capacity(settings.server.instance_memory), lambda caller: False
    )
    pool = InstancePool("b", settings, shared)

    def call(user):
        caller = Principal(tenant="acme", user=user)
        return pool.call(Call(InstanceKey("acme", user), caller, "tools/list", {}, settings.limits, {}))

    try:
        with pytest.raises(Failure, match="The gateway failed"):
            await call("alice")
        assert (await call("bob"))["tools"]
    finally:
        await pool.close()
