"""What the first release stored still holds, and its replicas work beside today's."""

import asyncio
import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.calls import ECHO, FORM, TASKS, retry
from tests.support.clients import EVERYTHING
from tests.support.cluster import SECRET
from tests.support.released import release_env, switch
from tests.support.waiting import eventually

NOTEBOOK = {
    "command": sys.executable,
    "args": ["-S", str(Path(__file__).with_name("notebook.py")), "{data}"],
    "prefix": "",
}
POLICY = {
    "tools": {"echo": {"confirm": True}, "big": {"output_size": "2KiB", "overflow": "page"}, "*": "allow"},
    "resources": {"*": "allow"},
}
UPDATED = "notifications/resources/updated"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return release_env(tmp_path_factory.mktemp("release") / "source")


async def command(gateway, *arguments):
    done = await asyncio.to_thread(gateway.run, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


async def note(client, text):
    return (await client.call("note", {"text": text})).value


async def cursor_of_a_long_result(client):
    cut = await client.call("big", {"size": 500, "letter": "paged "})
    return {"cursor": re.search(r'cursor \\?"([0-9a-f-]+)', cut.raw.decode())[1]}


def test_a_clone_that_lacks_the_release_says_so(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="whole history"):
        release_env(tmp_path / "source", "0" * 40)


@pytest.mark.parametrize("with_redis", [False, True], ids=["alone", "redis"])
async def test_all_that_the_release_stored_still_holds(backend, start, redis_server, release, with_redis):
    server = await backend(tools=[{"name": "drifts", "inputSchema": {"type": "object"}}])
    shared = {"redis": (await redis_server()).url, "secret": SECRET} if with_redis else {}
    gateway = await start({"b": server, "notebook": NOTEBOOK}, {"b": POLICY}, env=release, **shared)
    tokens = [
        await command(gateway, "token", "--tenant", "acme", "--user", user) for user in ("alice", "bob")
    ]
    alice, bob = [await gateway.client(token=token, capabilities=EVERYTHING) for token in tokens]
    await command(gateway, "revoke", "--tenant", "acme", "--user", "bob")
    await command(gateway, "pin", "--yes")
    await gateway.reaches("mcp_gateway_reloads_total", 1, result="ok")
    tools = await alice.names()
    assert {"drifts", "note"} < set(tools)
    await note(alice, "before")
    asking = {"name": "ask", "arguments": {"rounds": [[FORM]]}}
    answering = retry(asking, await alice.once("tools/call", asking))  # Sealed with the secret.
    session = await gateway.client("legacy", token=tokens[0])
    await session.rpc("resources/subscribe", {"uri": "test://public"})
    used, approval = [retry(ECHO, await alice.rpc("tools/call", ECHO)) for _ in range(2)]
    assert (await alice.rpc("tools/call", used)).value == ECHO["arguments"]
    cursor = await cursor_of_a_long_result(alice)

    script = json.loads((server.folder / "script.json").read_text())
    script["tools"][0]["description"] = "It has changed since it was pinned."
    (server.folder / "script.json").write_text(json.dumps(script))
    lock = next(gateway.folder.rglob("tools.lock"))
    pins = lock.read_bytes()
    await switch(gateway)

    assert await alice.names() == [name for name in tools if name != "drifts"]
    assert lock.read_bytes() == pins
    assert (await bob.rpc("tools/list")).status == 401
    assert "bob" in await command(gateway, "revoke", "--list")
    assert (await note(alice, "after"))["notes"] == ["before", "after"]
    assert (await alice.once("tools/call", answering)).value
    assert (await alice.rpc("tools/call", used)).error["code"] == -32602
    if with_redis:
        assert (await alice.rpc("tools/call", approval)).value == ECHO["arguments"]
        assert "paged" in (await alice.call("read_more", cursor)).text
        stream = await session.listen()
        await session.call("update", {"uri": "test://public"})
        await eventually(lambda: stream.params(UPDATED))


async def test_a_task_that_the_release_began_can_still_be_polled(backend, start, release):
    gateway = await start({"b": await backend("modern", "http")}, env=release)
    client = await gateway.client(capabilities=TASKS)
    task_id = (await client.call("begin_task", {"status": {"status": "working"}})).result["taskId"]
    await switch(gateway)
    assert (await client.rpc("tasks/get", {"taskId": task_id})).result["status"] == "working"


async def test_a_replica_of_the_release_works_beside_one_of_today(backend, start_cluster, release):
    cluster = await start_cluster({"b": await backend("legacy"), "notebook": NOTEBOOK}, {"b": POLICY})
    old, new = cluster.replicas
    await switch(old, release)
    for user, (here, there) in (("alice", (old, new)), ("bob", (new, old))):
        near, far = [await replica.client(user=user, capabilities=EVERYTHING) for replica in (here, there)]
        owned = await note(near, "near")
        assert await note(far, "far") == {"pid": owned["pid"], "notes": ["near", "far"]}
        assert "paged" in (await far.call("read_more", await cursor_of_a_long_result(near))).text
        long = {"content": [{"type": "text", "text": "x" * 100_000}]}
        assert (await far.call("reply", {"result": long})).result["content"] == long["content"]
        failed = await far.call("fail", {"error": {"code": 7, "message": "No.", "data": long}})
        assert failed.error["data"] == long
        approval = retry(ECHO, await near.rpc("tools/call", ECHO))
        assert (await far.rpc("tools/call", approval)).value == ECHO["arguments"]
        assert (await near.rpc("tools/call", approval)).error["code"] == -32602

        session = await here.client("legacy", user)
        stream = await session.listen()
        session.urls = there.urls()
        assert (await session.rpc("resources/subscribe", {"uri": "test://public"})).result == {}

        async def heard(session=session, stream=stream):
            await session.call("update", {"uri": "test://public"})
            return stream.params(UPDATED)

        await eventually(heard)
        assert (await session.send(method="DELETE")).status == 204
        await stream

        await command(here, "revoke", "--tenant", "acme", "--user", user)

        async def is_refused(far=far):
            return (await far.rpc("tools/list")).status == 401

        await eventually(is_refused)
    assert await cluster.metric("mcp_gateway_redis_errors_total") == 0
