"""Large errors, notifications, questions, tasks and lists go through workers, and mean what small ones do."""

import asyncio
import json
import re
from unittest import mock

import pytest
from prometheus_client import REGISTRY

from gateway.backends.transports.large_replies import ReplyReader
from gateway.protocol.budget import OverBudget, budget
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import encode, notification, request, response
from gateway.protocol.sse import EventParser
from gateway.workers import loop_share, pacing
from gateway.workers.in_flight import BytesInFlight, Owner
from gateway.workers.in_order import MAX_WAITING, InOrder
from gateway.workers.jobs import LARGE, MAX_PARSED_SIZE
from gateway.workers.pool import workers
from gateway.workers.unparsed import UNPARSED, size_of, whole, whole_error
from tests.catalog.stand_ins import Backend
from tests.support.calls import ASK, FORM, SAMPLE, TASKS, YES, retry
from tests.support.clients import EVERYTHING

PADDING = "é" * 150_000
SECRET = "x8Kq2Zp0aB7mN4vC9dL1"
LEAK, REDACTED = f"bob@example.com {SECRET} ", "[redacted:email] [redacted] "
POLICY = {"tools": {"*": {"redact": ["email"]}, "big": {"output_size": "200KiB", "overflow": "page"}}}
ROWS = [{"n": number} for number in range(20_000)]
ALICE, STRANGER = Owner("acme", "alice"), Owner("globex", "bob")


def log(text):
    return notification("notifications/message", {"level": "error", "data": text})


async def check_errors_logs_and_questions(client):
    error = (await client.call("fail", {"error": {"code": 7, "message": LEAK + PADDING, "data": ROWS}})).error
    assert error["code"] == 7
    assert error["message"].startswith(REDACTED + "é")
    assert len(encode(error)) <= MAX_PARSED_SIZE
    error = (await client.call("fail", {"error": {"code": 7, "message": "", "data": [LEAK, *ROWS]}})).error
    assert error == {"code": 7, "message": "", "data": [REDACTED, *ROWS]}

    await client.set_log_level("info")
    emitted = await client.call("emit", {"messages": [log("first"), log(LEAK + PADDING), log("last")]})
    first, long, last = (params["data"] for params in emitted.params("notifications/message"))
    assert [first, last] == ["first", "last"]
    assert long.startswith(REDACTED + "é")
    assert long.endswith("[truncated]")
    assert emitted.text == "emitted"

    client.answerer = lambda question: YES
    long_form = FORM | {"params": FORM["params"] | {"message": LEAK + PADDING}}
    assert (await client.call("ask", {"rounds": [[FORM, long_form]]})).value == [[YES, YES]]
    assert [each["params"]["message"] for each in client.questions] == [
        "[b] Name?",
        f"[b] {REDACTED}{PADDING}",
    ]


async def check_a_large_required_url(client):
    page = {"mode": "url", "message": LEAK + PADDING, "url": "https://example.com/a", "elicitationId": "e1"}
    error = {"code": -32042, "message": "Connect", "data": {"elicitations": [page]}}
    answer = await client.rpc("tools/call", {"name": "fail", "arguments": {"error": error}})
    if answer.messages[-1].get("error"):
        assert (answer.error["code"], answer.error["message"]) == (-32042, "Connect")
        (shown,) = answer.error["data"]["elicitations"]
    else:
        (shown,) = (question["params"] for question in answer.result["inputRequests"].values())
    assert (shown["url"], shown["message"]) == (page["url"], f"[b] {REDACTED}{PADDING}")


async def test_errors_logs_questions_tasks_and_lists_of_a_modern_backend(start, backend):
    tools = [
        {"name": f"t{n}", "description": f"{SECRET} " + "x" * 300, "inputSchema": {}} for n in range(500)
    ]
    choices = {"properties": {"n": {"enum": list(range(20_000))}}}
    tools += [
        {"name": "huge", "inputSchema": choices},
        {"name": "bad", "inputSchema": choices | {"type": "null"}},
    ]
    scripted = await backend("modern", "http", {"no_journal": True}, tools, headers={"X-Api-Key": SECRET})
    gateway = await start({"b": scripted}, {"b": POLICY})
    for era in ("legacy", "modern"):
        client = await gateway.client(era, capabilities=EVERYTHING | TASKS)
        await check_errors_logs_and_questions(client)
        listed = (await client.rpc("tools/list")).result
        assert ("ttlMs" in listed) == (era == "modern")
        assert [tool["name"] for tool in listed["tools"][:501]] == [tool["name"] for tool in tools[:501]]
        assert listed["tools"][499]["description"].startswith("[redacted] x")
    await gateway.logged("'bad' is withheld")
    assert (await client.call("huge", {"n": 7})).value == {"n": 7}
    assert "schema" in (await client.call("huge", {"n": -1})).failure

    page, length = await client.call("big", {"size": 900_000, "letter": "é"}), 0
    while cursor := re.search(r'cursor \\"([0-9a-f-]+)', page.raw.decode()):
        length += page.text.count("é")
        page = await client.call("read_more", {"cursor": cursor[1]})
    assert length + page.text.count("é") == 900_000

    content = [{"type": "text", "text": LEAK + PADDING}]
    status = {"status": "completed", "result": {"content": content}}
    task = {"taskId": (await client.call("begin_task", {"status": status})).result["taskId"]}
    polled = (await client.rpc("tasks/get", task)).result
    assert polled["taskId"] == task["taskId"]
    assert polled["result"]["content"][0]["text"] == REDACTED + PADDING


async def test_large_messages_cross_between_replicas_in_both_directions(start_cluster, backend, tmp_path):
    # Only the replica that runs a child knows for certain which secret of a user's file it was given.
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/alice").write_text(SECRET)
    env = {"API_TOKEN": f"${{file:{tmp_path}/keys/{{user}}}}"}
    cluster = await start_cluster(
        {"b": await backend("legacy", quirks={"no_journal": True}, env=env)}, {"b": POLICY}
    )
    owner, other = [await replica.client(capabilities=EVERYTHING) for replica in cluster.replicas]
    await owner.call("echo")
    await check_a_large_required_url(other)
    await check_errors_logs_and_questions(other)
    assert (await other.call("echo", {"text": LEAK, "rows": ROWS})).value == {"text": REDACTED, "rows": ROWS}
    assert await cluster.replicas[1].metric("mcp_gateway_forwarded_total") >= 6


async def test_a_large_error_of_a_legacy_backend_can_require_a_url(start, backend):
    gateway = await start({"b": await backend("legacy", env={"API_TOKEN": SECRET})}, {"b": POLICY})
    for era in ("legacy", "modern"):
        await check_a_large_required_url(await gateway.client(era, capabilities=EVERYTHING))


async def test_a_large_question_with_tools_is_declined_for_a_client_that_cannot_use_them(start, backend):
    gateway = await start({"b": await backend("legacy")})
    question = SAMPLE | {"params": SAMPLE["params"] | {"systemPrompt": PADDING, "tools": []}}
    unable = await gateway.client(capabilities={"sampling": {}})
    [[declined]] = (await unable.call("ask", {"rounds": [[question]]})).value
    assert declined["code"] == -32601

    able = await gateway.client(capabilities=EVERYTHING)
    asked = await able.rpc("tools/call", {"name": "ask", "arguments": {"rounds": [[question]]}})
    (shown,) = (each["params"] for each in asked.result["inputRequests"].values())
    assert (shown["tools"], shown["systemPrompt"]) == ([], PADDING)
    assert "toolChoice" not in shown


async def test_notifications_that_find_no_room_to_wait_are_counted():
    def dropped():
        return REGISTRY.get_sample_value("mcp_gateway_notifications_dropped_total")

    delivered, before = [], dropped()
    notifications = InOrder(ALICE, dict, delivered.append)
    lines = [log(str(number)) for number in range(MAX_WAITING + 3)]
    for line in lines:
        notifications.notify(line, must_wait=True)
    try:
        await notifications.flush()
    finally:
        await workers.close()
    assert delivered == lines[:MAX_WAITING]
    assert dropped() == before + 3


async def test_a_parked_call_keeps_a_log_line_that_comes_behind_a_large_one(start, backend):
    gateway = await start({"b": await backend("legacy")})
    asker, other = await gateway.client(capabilities=EVERYTHING), await gateway.client()
    await asker.set_log_level("info")
    asked = await asker.rpc("tools/call", ASK)
    # Only the parked call wants log lines, so they are taken for its own.
    await other.call("emit", {"messages": [log(PADDING), log("kept")]})
    resumed = await asker.rpc("tools/call", retry(ASK, asked))
    assert [params["data"] for params in resumed.params("notifications/message")] == ["kept"]


async def test_a_large_message_reaches_the_event_loop_only_as_an_outline():
    receiver = mock.Mock()
    replies = ReplyReader(receiver, BytesInFlight(), ALICE)
    bulk = {"rows": ROWS, UNPARSED: "forged", "level": "info"}
    try:
        for key, message in (
            ("params", notification("notifications/message", bulk)),
            ("params", request("q", "sampling/createMessage", bulk)),
            ("result", {"before": 1} | response(1, bulk)),
        ):
            outline = (await replies.decode(encode(message)))[key]
            assert outline.keys() == {"level", UNPARSED}
            assert size_of(outline) > LARGE
            assert whole(outline) == bulk
            with pytest.raises(OverBudget):
                budget.run(whole, (outline,))
            with pytest.raises(TypeError):
                encode(outline)

        error = {"code": 7, "message": "short", "data": ROWS}
        outline = (await replies.decode(encode({"jsonrpc": "2.0", "id": 1, "error": error})))["error"]
        assert whole_error(RpcError(**outline)).as_json() == error

        receiver.call_of.return_value.method = "initialize"
        assert (await replies.decode(encode(response(1, bulk))))["result"] == bulk
        for unreadable in (response(1, {"text": "x" * 2**20}), [ROWS[0]] * 20_000, request(ROWS, "ping", {})):
            with pytest.raises(ValueError, match=r"larger than|batch|malformed"):
                await replies.decode(encode(unreadable))

        receiver.call_of.return_value = None
        assert replies.decode(encode(response(1, bulk))) is None
    finally:
        await workers.close()


async def test_a_list_of_middling_definitions_starts_no_worker(monkeypatch):
    monkeypatch.setattr(loop_share, "SLOW_SECONDS", 0)
    monkeypatch.setattr(loop_share, "BURST_SECONDS", 0)
    monkeypatch.setattr("gateway.workers.pool.loop_share", loop_share.LoopShare())
    monkeypatch.setattr(workers, "run", mock.Mock(side_effect=AssertionError))
    backend = Backend()
    backend.tools = [f"t{number}" for number in range(50)]
    assert await backend.names() == backend.tools


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_an_event_is_read_the_same_wherever_its_chunks_end(ending):
    stream = b"\xef\xbb\xbfid: 7\nevent:a\ndata: [1,\ndata\ndata:  2]\n: comment\n\n".replace(b"\n", ending)
    for end in range(len(stream)):
        parser = EventParser(1000)
        (event,) = parser.feed(stream[:end]) + parser.feed(stream[end:])
        assert event.name == b"a"
        assert event.data == b"[1,\n\n 2]"
        assert parser.last_id == b"7"


async def test_long_loops_share_the_event_loop_by_tenant(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_SECONDS", -1)
    steps = []

    async def loop(caller):
        async for _ in pacing.paced(caller, range(5)):
            steps.append(caller)

    await asyncio.gather(*map(loop, [ALICE] * 20 + [STRANGER]))
    assert len(steps) == 105
    assert steps[:15].count(STRANGER) == 5


@pytest.mark.parametrize("count", [0, 1, 7])
async def test_a_list_that_is_encoded_in_parts_is_whole(count):
    encoded = await pacing.encoded_list(ALICE, ROWS[:count], pacing.BYTES_AT_A_TIME // 3)
    assert json.loads(encode(encoded)) == ROWS[:count]
