"""Backends that flood, never end, inflate, repeat themselves or do not listen."""

import asyncio
import gzip
import json

import pytest

from tests.core.test_pairings import FORM
from tests.core.test_sessions import LONG
from tests.support.clients import EVERYTHING

MEBIBYTE = "x" * 2**20
STREAM, JSON = {"Content-Type": "text/event-stream"}, {"Content-Type": "application/json"}


async def test_an_endless_line_takes_no_memory_and_the_child_goes_on(backend, start):
    gateway = await start({"b": await backend()}, server={"message_size": "4MiB"})
    client = await gateway.client()
    await client.call("echo")
    before = gateway.memory
    assert (await client.call("babble", {"size": 200 * 2**20})).text == "babbled"
    assert gateway.memory - before < 20


@pytest.mark.parametrize(
    ("body", "times", "headers", "expected"),
    [
        (MEBIBYTE, 300, JSON, "larger than"),
        (MEBIBYTE, 300, STREAM, "larger than"),
        (f"data: {MEBIBYTE}\n", 300, STREAM, "larger than"),
        (": still here\n\n" * 100, 10**7, STREAM, "took too long"),
        (
            gzip.compress(bytes(50 * 2**20)).decode("latin-1"),
            20,
            JSON | {"Content-Encoding": "gzip"},
            "could not be read",
        ),
    ],
    ids=["body", "line", "event", "stream", "gzip"],
)
async def test_an_endless_or_inflating_reply_fails_its_call_alone(
    backend, start, body, times, headers, expected
):
    server = await backend(
        "modern", "http", quirks={"raw": {"tools/call": {"body": body, "times": times, "headers": headers}}}
    )
    gateway = await start({"b": server}, server={"message_size": "4MiB"}, limits={"timeout": "2s"})
    client = await gateway.client()
    await client.names()
    before = gateway.memory
    assert expected in (await client.call("echo")).failure
    assert gateway.memory - before < 30
    assert (await client.rpc("prompts/get", {"name": "greet"})).result["messages"]


async def test_a_second_answer_or_one_on_another_calls_stream_reaches_nobody(backend, start):
    child, web = await backend("legacy"), await backend("modern", "http", prefix="web_")
    gateway = await start({"child": child, "web": web})
    alice, bob = await gateway.client(), await gateway.client(user="bob")

    def answer(text, request_id="ID"):
        result = json.dumps({"content": [{"type": "text", "text": text}]})
        return f'{{"jsonrpc": "2.0", "id": {request_id}, "result": {result}}}'

    for name in ("emit", "web_emit"):
        reply = await alice.call(
            name, {"messages": [answer("wrong", '"ID"'), answer("first"), answer("second")]}
        )
        assert (reply.text, len(reply.messages)) == ("first", 1)
    running = await bob.begin(
        "tools/call", LONG | {"name": "web_sleep", "arguments": {"seconds": 1, "steps": 1}}
    )
    bobs = web.seen("tools/call")[-1]["id"]
    progress = {
        "jsonrpc": "2.0",
        "method": "notifications/progress",
        "params": {"progressToken": bobs, "progress": 9},
    }
    await alice.call("web_emit", {"messages": [progress, answer("forged", bobs)]})
    assert ((await running).text, len(running.messages)) == ("done", 2)


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_floods_of_notifications_and_requests_are_bounded(backend, start, transport):
    gateway = await start({"b": await backend("legacy", transport, quirks={"no_journal": True})})
    client = await gateway.client(capabilities=EVERYTHING)
    stream = await client.listen()
    await client.call("echo")
    before = gateway.memory
    changed = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    assert (await client.call("emit", {"messages": [changed, ping], "times": 10_000})).text == "emitted"
    assert len(stream.messages) < 200
    asked = await client.call(
        "emit", {"messages": [{"jsonrpc": "2.0", "id": 2, **FORM}], "times": 2000, "wait": 30}
    )
    assert len(asked.result["inputRequests"]) <= 64
    assert gateway.memory - before < 60


async def test_a_child_that_does_not_read_gets_no_growing_queue(backend, start):
    gateway = await start(
        {"b": await backend(quirks={"no_journal": True})},
        {"b": {"tools": {"echo": {"timeout": "100ms"}, "*": "allow"}}},
    )
    client = await gateway.client()
    await client.begin("tools/call", LONG | {"name": "block", "arguments": {"seconds": 60}})
    failures = []
    for _ in range(6):
        failures += [
            each.failure
            for each in await asyncio.gather(*(client.call("echo", {"a": MEBIBYTE * 3}) for _ in range(5)))
        ]
    assert ("took too long" in failures[0], "not reading" in failures[-1]) == (True, True)
