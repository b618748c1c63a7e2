import asyncio
import json

import psutil
import pytest

from tests.support.calls import TASKS
from tests.support.clients import META
from tests.support.waiting import eventually

UPDATED = "notifications/resources/updated"


@pytest.mark.parametrize("backend_era", ["modern", "legacy"])
async def test_one_backend_subscription_serves_all_whom_policy_allows(backend, start, backend_era):
    server = await backend(backend_era, isolation="shared")
    policy = {"tools": {"*": "allow"}, "resources": {"test://public": {"groups": ["readers"]}}}
    gateway = await start({"b": server}, {"b": policy})
    readers = [await gateway.client(era, era, groups=["readers"]) for era in ("modern", "legacy")]
    outsider = await gateway.client(user="outsider")
    streams = [await client.listen("test://public") for client in (*readers, outsider)]

    def subscriptions():
        return [
            m
            for m in server.seen("resources/subscribe") + server.seen("subscriptions/listen")
            if "public" in json.dumps(m)
        ]

    assert len(subscriptions()) == 1
    assert "resourceSubscriptions" not in streams[2].messages[0]["params"]["notifications"]
    await outsider.call("update", {"uri": "test://public"})
    await eventually(lambda: all(stream.params(UPDATED) for stream in streams[:2]))

    await gateway.reloading(lambda: gateway.write_policy("b", {"tools": {"*": "allow"}}))
    await outsider.call("update", {"uri": "test://public"})
    await outsider.call("add_tool", {"name": "barrier"})
    await eventually(
        lambda: all(len(stream.params("notifications/tools/list_changed")) == 2 for stream in streams)
    )
    assert [len(stream.params(UPDATED)) for stream in streams] == [1, 1, 0]
    for stream in streams:
        stream.abort()
    await eventually(lambda: server.seen("resources/unsubscribe") or server.events("unlistened"))


async def test_only_what_was_asked_for_is_sent(backend, start):
    client = await (await start({"b": await backend()})).client()
    prompts = await client.begin("subscriptions/listen", {"notifications": {"promptsListChanged": True}})
    everything = await client.listen()
    await client.call("add_tool", {"name": "new"})
    await eventually(lambda: len(everything.messages) == 2)
    assert [message["params"]["notifications"] for message in prompts.messages] == [
        {"promptsListChanged": True}
    ]


async def test_a_stream_ends_when_its_token_expires(backend, start, era):
    gateway = await start({"b": await backend()})
    client = await gateway.client(era)
    client.token = gateway.token(seconds=2)
    stream = await asyncio.wait_for(await client.listen(), 20)
    assert stream.status == 200
    if era == "modern":
        assert stream.result["_meta"][META + "subscriptionId"] == stream.messages[-1]["id"]


async def test_a_reader_that_never_reads_cannot_grow_memory(backend, start):
    gateway = await start({"b": await backend("legacy")}, server={"read_timeout": "2s"})
    client = await gateway.client()
    message = client.message(
        "subscriptions/listen", {"notifications": {"resourceSubscriptions": ["test://public"]}}
    )
    headers = {
        "Authorization": f"Bearer {client.token}",
        "MCP-Protocol-Version": client.version,
        "Mcp-Method": message["method"],
    }
    async with gateway.http.post(gateway.url, json=message, headers=headers):
        before = psutil.Process(gateway.process.pid).memory_info().rss
        await client.call("update", {"uri": "test://public", "times": 2000, "padding": 50_000})
        assert psutil.Process(gateway.process.pid).memory_info().rss - before < 30 * 2**20
        await gateway.reaches("mcp_gateway_streams", 0)
        await gateway.audited(method="subscriptions/listen")


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_task_is_its_users_and_meets_the_tools_policy_and_bounds(backend, start, transport):
    server = await backend("modern", transport, quirks={"capabilities": TASKS}, isolation="shared")
    gateway = await start(
        {"b": server}, {"b": {"tools": {"begin_task": {"output_size": "2KiB", "redact": ["email"]}}}}
    )
    alice, bob = [await gateway.client(user=user, capabilities=TASKS) for user in ("alice", "bob")]
    assert (await alice.rpc("server/discover")).result["capabilities"]["extensions"] == TASKS["extensions"]
    legacy = await gateway.client("legacy", capabilities=TASKS)
    assert "extensions" not in legacy.greeting["capabilities"]

    status = {
        "status": "completed",
        "result": {"content": [{"type": "text", "text": "a@example.com " + "x" * 9000}]},
    }
    begun = (await alice.call("begin_task", {"status": status})).result
    assert begun["resultType"] == "task"
    assert begun["taskId"] != "task0"
    task = {"taskId": begun["taskId"]}
    for method in ("tasks/get", "tasks/cancel"):
        assert (await bob.rpc(method, task)).error["code"] == -32602
        assert (await alice.rpc(method, {"taskId": "task0"})).error["code"] == -32602
        assert (await (await gateway.client()).rpc(method, task)).error["code"] == -32021
        assert server.seen(method) == []

    stream = await alice.begin("subscriptions/listen", {"notifications": {"taskIds": [begun["taskId"]]}})
    await eventually(lambda: stream.messages)
    await alice.rpc("tasks/cancel", task)
    for seen in (
        (await alice.rpc("tasks/get", task)).result,
        (await eventually(lambda: stream.params("notifications/tasks")))[0],
    ):
        text = json.dumps(seen["result"], separators=(",", ":"), ensure_ascii=False)
        assert seen["taskId"] == begun["taskId"]
        assert len(text) <= 2048
        assert "example.com" not in text

    assert "could not be read" in (await legacy.call("begin_task", {"status": status})).failure
    await gateway.reloading(lambda: gateway.write_policy("b", {}))
    assert (await alice.rpc("tasks/get", task)).error["code"] == -32602


@pytest.mark.parametrize("backend_era", ["modern", "legacy"])
async def test_a_listener_who_comes_first_hears_of_an_http_backends_changes(backend, start, backend_era):
    gateway = await start({"b": await backend(backend_era, "http")})
    stream = await (await gateway.client()).listen("test://public")
    assert stream.messages[0]["params"]["notifications"]["resourceSubscriptions"] == ["test://public"]
    stranger = await gateway.client(user="bob", tenant="globex")
    await stranger.call("add_tool", {"name": "new"})
    await stranger.call("update", {"uri": "test://public"})
    await eventually(lambda: stream.params("notifications/tools/list_changed") and stream.params(UPDATED))


async def test_a_stream_that_opens_during_a_subscribe_takes_it_over(backend, start):
    """Official clients open their stream in the background."""
    server = await backend("legacy", quirks={"subscribe_delay": 0.3})
    client = await (await start({"b": server}, limits={"timeout": "5s"})).client("legacy")
    subscribing = asyncio.create_task(client.rpc("resources/subscribe", {"uri": "test://public"}))
    await eventually(lambda: server.seen("resources/subscribe"))
    stream = await client.listen()
    assert (await subscribing).result == {}
    await client.call("update", {"uri": "test://public"})
    await eventually(lambda: stream.params(UPDATED), 5)


async def test_a_subscription_that_was_given_up_does_not_undo_the_next(backend, start):
    server = await backend("legacy", quirks={"subscribe_delay": 0.5})
    client = await (await start({"b": server})).client()
    first = asyncio.create_task(client.listen("test://public"))
    await eventually(lambda: server.seen("resources/subscribe"))
    first.cancel()
    await eventually(lambda: server.seen("resources/unsubscribe"))
    stream = await client.listen("test://public")
    await client.call("update", {"uri": "test://public"})
    await eventually(lambda: stream.params(UPDATED), 5)


async def test_one_users_rejected_request_interrupts_nobodys_subscription(backend, start):
    server = await backend("modern", "http", quirks={"raw": {"prompts/get": {"status": 400, "body": "No"}}})
    gateway = await start({"b": server})
    stream = await (await gateway.client()).listen("test://public")
    other = await gateway.client(user="bob")
    assert (await other.rpc("prompts/get", {"name": "greet"})).error
    await other.call("update", {"uri": "test://public"})
    await eventually(lambda: stream.params(UPDATED), 5)
