"""A large result is filtered in a worker process, and comes out just as a small one does."""

import asyncio
import json
import sys

import pytest

from gateway.backends.transports.large_replies import UnparsedResult
from gateway.protocol.errors import Failure
from tests.support.calls import YES
from tests.support.clients import EVERYTHING

PADDING = "x" * 100_000
JOBS = "mcp_gateway_worker_jobs_total"
SECRET = "x8Kq2Zp0aB7mN4vC9dL1"
BACKENDS = [("modern", "stdio"), ("legacy", "stdio"), ("modern", "http"), ("legacy", "http")]
FLOODING_SERVER = """
import json, sys
for message in map(json.loads, sys.stdin):
    result = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {}},
        "tools/list": {"tools": [{"name": "last", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "done"}]},
    }.get(message["method"], {})
    flood = "{}\\n" * 100_000 if "content" in result else ""
    if "id" in message:
        print(flood + json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
    if flood:
        break
"""


def said(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


@pytest.mark.parametrize(("backend_era", "transport"), BACKENDS)
async def test_a_large_result_is_redacted_framed_and_shaped_like_a_small_one(
    start, backend, backend_era, transport
):
    given = {"env": {"API_TOKEN": SECRET}} if transport == "stdio" else {"headers": {"X-Api-Key": SECRET}}
    scripted = await backend(backend_era, transport, quirks={"no_journal": True}, **given)
    policy = {"tools": {"reply": {"redact": ["email"]}, "big": {"untrusted": True, "output_size": "80KiB"}}}
    gateway = await start({"b": scripted}, {"b": policy})
    for era in ("modern", "legacy"):
        client = await gateway.client(era)
        for more in ({}, {"isError": True, "_meta": None}, {"structuredContent": {"to": "ann@example.com"}}):
            small = await client.call("reply", said(f"bob@example.com {SECRET} .", **more))
            large = await client.call("reply", said(f"bob@example.com {SECRET} .{PADDING}", **more))
            assert small.result["content"][0]["text"] == "[redacted:email] [redacted] ."
            assert json.loads(json.dumps(large.result).replace(PADDING, "")) == small.result
        jobs = await gateway.metric(JOBS, result="done")
        cut = (await client.call("big", {"size": 200_000})).result
        assert await gateway.metric(JOBS, result="done") == jobs + 1
        assert len(json.dumps(cut, separators=(",", ":"))) <= 80 * 1024
        assert "untrusted" in json.dumps(cut)
        assert "Output truncated" in json.dumps(cut)
    assert (await gateway.audited(tool="big"))["truncated"]
    await gateway.audited(tool="reply", outcome="tool_error")


async def test_a_large_question_is_still_asked_wherever_its_type_is_written(start, backend):
    gateway = await start({"b": await backend()})
    client = await gateway.client(capabilities=EVERYTHING)
    params = {"mode": "form", "message": "?", "requestedSchema": {"type": "object", "properties": {}}}
    question = {"inputRequests": {"q": {"method": "elicitation/create", "params": params}}}
    result = {"before": PADDING, "resultType": "input_required", **question, "after": PADDING}
    asked = await client.rpc("tools/call", {"name": "reply", "arguments": {"result": result}})
    assert asked.result["resultType"] == "input_required"
    assert list(asked.result["inputRequests"]) == ["q"]

    async def accept(question):
        return YES

    client.answerer = accept
    long_question = {"method": "elicitation/create", "params": params | {"message": PADDING}}
    assert (await client.call("ask", {"rounds": [[long_question]]})).value == [[YES]]


@pytest.mark.parametrize(
    "response",
    [
        b'{"jsonrpc":"2.0","id":1,"result":{},"id":2}',
        b'{"jsonrpc":"2.0","id":1,"result":{},"error":{"code":1}}',
        b'{"jsonrpc":"2.0","id":1,"result":{},"result":7}',
        b'{"jsonrpc":"2.0","id":1,"result":{"cut":',
    ],
)
def test_a_response_that_is_not_what_its_ends_promised_fails_its_call(response):
    with pytest.raises(Failure, match="could not be read"):
        UnparsedResult(response, 1).parse()


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_many_large_results_at_once_each_reach_their_own_call(start, backend, transport):
    gateway = await start({"b": await backend("modern", transport, quirks={"no_journal": True})})
    client, sizes = await gateway.client(), range(4_000_000, 4_000_020)
    answers = await asyncio.gather(*(client.call("big", {"size": size}) for size in sizes))
    assert [len(answer.text) for answer in answers] == list(sizes)


async def test_a_child_that_floods_its_output_and_exits_still_delivers_its_last_answer(start, tmp_path):
    script = tmp_path / "flooding.py"
    script.write_text(FLOODING_SERVER)
    backend = {"command": sys.executable, "args": [str(script)], "era": "legacy", "prefix": ""}
    client = await (await start({"b": backend})).client()
    assert (await client.call("last")).text == "done"
