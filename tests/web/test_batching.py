"""Requests that arrive in one turn of the event loop go through each stage together."""

import asyncio
import json
import signal
from contextlib import ExitStack, contextmanager

from gateway.base.batching import Batching
from tests.faults.test_clients import head, whole
from tests.support.waiting import eventually
from tests.web.test_http import dial, exchange, with_headers


def arrive(batching, requests):
    for _ in range(requests):
        batching.note_arrival()
    for _ in range(requests):
        batching.note_start()
    return batching.is_on


def test_batching_follows_the_load():
    batching = Batching()
    assert not any(arrive(batching, 1) for _ in range(100))
    assert arrive(batching, 16)
    assert arrive(batching, 1), "one straggler does not end it"
    assert not [arrive(batching, 1) for _ in range(10)][-1]


@contextmanager
def frozen(gateway):
    """All that is sent meanwhile reaches the gateway in one turn."""
    gateway.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        gateway.process.send_signal(signal.SIGCONT)


async def test_each_call_of_a_batch_keeps_its_own_caller_decision_and_answer(backend, start):
    server = await backend()
    gateway = await start({"b": server}, {"b": {"tools": {"echo": {"groups": ["staff"]}}}})
    clients = [
        await gateway.client(era, user, groups=groups)
        for era in ("modern", "legacy")
        for user, groups in (("alice", ["staff"]), ("bob", []))
    ]
    assert (await clients[0].call("echo")).text == "{}"
    with ExitStack() as stack:
        plugs = [stack.enter_context(dial(gateway)) for _ in range(24)]
        await gateway.reaches("mcp_gateway_connections", len(plugs) + 1)
        with frozen(gateway):
            for number, plug in enumerate(plugs):
                plug.sendall(whole(clients[number % 4], "echo", number=number))
        answers = [json.loads((await asyncio.to_thread(exchange, plug))[1]) for plug in plugs]

    for number in range(0, 24, 2):
        assert json.loads(answers[number]["result"]["content"][0]["text"]) == {"number": number}
        assert answers[number + 1]["error"]["message"] == "Unknown tool: echo"
    assert server.calls() == ["echo"] * 13

    def outcomes():
        calls = [line for line in gateway.audit_lines() if line["method"] == "tools/call"]
        return len(calls) == 25 and sorted((line["user"], line["decision"]) for line in calls)

    assert await eventually(outcomes) == [("alice", "allow")] * 13 + [("bob", "deny")] * 12


async def test_a_client_that_leaves_in_the_middle_of_a_batch_leaves_no_stream(backend, start):
    gateway = await start({"b": await backend()})
    client = await gateway.client()
    message = client.message("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    request = (
        with_headers(head(client, message), b"Accept: text/event-stream\r\n") + json.dumps(message).encode()
    )
    plugs = [dial(gateway) for _ in range(12)]
    await gateway.reaches("mcp_gateway_connections", len(plugs))
    with frozen(gateway):
        for plug in plugs:
            plug.sendall(request)
            plug.close()
    # A request's line is written when it ends.
    await eventually(lambda: len(gateway.audit_lines()) == len(plugs))
    assert {line["outcome"] for line in gateway.audit_lines()} <= {"cancelled", "aborted"}
