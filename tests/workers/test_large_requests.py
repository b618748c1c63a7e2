"""A large request is checked in a worker process, and means just what a small one does."""

import asyncio
import itertools
import json

import pytest

from gateway.protocol.errors import Refusal
from gateway.protocol.messages import encode
from gateway.workers.large_requests import CheckedText, UnparsedArguments, outline_request, split_tool_call
from gateway.workers.unparsed import Unparsed
from tests.support.calls import YES
from tests.support.clients import EVERYTHING
from tests.support.waiting import eventually

PADDING = "x" * 100_000
JOBS = "mcp_gateway_worker_jobs_total"
TOOL = {
    "name": "typed",
    "inputSchema": {
        "type": "object",
        "properties": {"n": {"type": "integer"}, "word": {"type": "string", "pattern": "^[a-z]+$"}},
    },
}
RULES = {
    "n": {"maximum": 10, "optional": True},
    "path": {"under": "/srv/{user}", "optional": True},
    "link": {"hosts": ["*.example.com"], "optional": True},
    "owner": {"set": "{user}"},
}
CASES = [
    {"n": 7, "price": 1.5},
    {"n": "7", "word": None},
    {"n": 11},
    {"N": 1},
    {"word": "UPPER"},
    {"path": "/srv/alice/a/../b", "note": "bob@example.com"},
    {"path": "/srv/alice/../bob"},
    {"link": "https://docs.example.com/"},
    {"link": "https://example.org/"},
    {"owner": "bob"},
]


def workers_of(gateway):
    return [child for child in gateway.descendants() if "gateway.workers" in " ".join(child.cmdline())]


def call_with(params):
    return encode({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "t"} | params})


def test_unchecked_arguments_cannot_be_sent_on():
    for message in (
        split_tool_call(call_with({"arguments": {"text": PADDING}})),
        outline_request(Unparsed(call_with({"arguments": {"text": PADDING}, "x": 1}))),
    ):
        assert message["params"]["arguments"].parse() == {"text": PADDING}
        with pytest.raises(TypeError):
            encode(message)


def test_bulk_that_is_only_passed_on_keeps_its_value_and_any_other_is_bounded():
    bulk = [{"n": [1]}] * 30_000
    body = call_with({"_meta": {"vendor/rows": bulk}, "extra": bulk})
    assert json.loads(encode(outline_request(Unparsed(body)))) == json.loads(body)
    with pytest.raises(Refusal, match="may hold 50000 values"):
        outline_request(Unparsed(call_with({"inputResponses": {"a": bulk}})))


@pytest.mark.parametrize(
    ("members", "is_spared"),
    [
        ('"n": 1, "text": "LONG\\u00e9\\n", "n": 2.50', True),
        ('"text": "aLONG",\n"t\\u0065xt":\n"bLONG"\n', True),
        ('"text": "LONG1", "text": "LONG2"', False),
        ('"text": "LONG", "text": "short"', False),
        ('"inner": {"text": "LONG"}', False),
    ],
)
def test_a_long_string_is_sent_as_it_was_written_only_if_it_is_the_one_that_was_checked(members, is_spared):
    source = UnparsedArguments(("{" + members.replace("LONG", PADDING) + "}").encode())
    given = source.parse()
    text = CheckedText.of(given, given, source)
    assert bool(text.after) == is_spared
    sent = bytes(text.joined(source))
    assert json.loads(sent, object_pairs_hook=list) == json.loads(encode(given), object_pairs_hook=list)
    assert b"\n" not in sent
    changed = given | {"text": "y" + PADDING}
    assert bytes(CheckedText.of(changed, given, source).joined(source)) == encode(changed)


async def test_large_arguments_meet_the_same_rules_and_audit_as_small_ones(start, backend, era):
    policy = {"tools": {"typed": {"arguments": RULES, "audit": ["n", "note", "owner"], "redact": ["email"]}}}
    gateway = await start({"b": await backend(tools=[TOOL], quirks={"no_journal": True})}, {"b": policy})
    client = await gateway.client(era)
    for arguments in CASES:
        small = await client.call("typed", arguments | {"padding": ""})
        large = await client.call("typed", arguments | {"padding": PADDING})
        assert json.dumps(large.result).replace(PADDING, "") == json.dumps(small.result)
    assert await gateway.metric(JOBS, result="done") >= len(CASES)
    await eventually(lambda: sum(line["tool"] == "typed" for line in gateway.audit_lines()) == 2 * len(CASES))
    lines = [line for line in gateway.audit_lines() if line["tool"] == "typed"]
    for small, large in zip(lines[::2], lines[1::2], strict=True):
        for field in ("decision", "outcome", "detail", "arguments"):
            assert large[field] == small[field]


async def test_a_backend_gets_large_arguments_only_as_they_were_checked(start, backend):
    scripted = await backend(tools=[TOOL])
    policy = {"tools": {"typed": {"arguments": {"n": RULES["n"]}}}}
    client = await (await start({"b": scripted}, {"b": policy})).client()
    message = client.message("tools/call", {"name": "typed", "arguments": "ARGUMENTS"})

    async def send(members):
        arguments = f'{{"padding": "{PADDING}", {members}}}'
        body = json.dumps(message).replace('"ARGUMENTS"', arguments)
        return await (await client.send(body.encode(), client.headers_for(message)))

    smuggled = json.dumps({"jsonrpc": "2.0", "id": 9, "method": "tools/call", "params": {"name": "echo"}})
    assert (await send(f'"line":\n{smuggled}\n')).value["line"]["id"] == 9
    assert "`n`" in (await send('"n": 1, "n": 11')).failure
    assert (await send('"n": 11, "n": 1')).value["n"] == 1
    assert (await send('"deep": ' + "[" * 99 + "]" * 99)).status == 400
    assert (await send('"number": 1e999')).status == 400
    assert scripted.calls() == ["typed", "typed"]


async def test_the_gateways_own_tools_can_read_their_arguments_in_a_large_batch(start, backend):
    gateway = await start({"b": await backend()}, endpoints={"all": {"search": True}})
    client = await gateway.client("legacy", version="2025-03-26")
    client.urls = itertools.repeat(f"{gateway.url}/all")
    await client.connect()
    calls = {"find_tools": {"query": "echo"}, "call_tool": {"name": "echo", "arguments": {"text": PADDING}}}
    batch = [client.message("tools/call", {"name": name, "arguments": each}) for name, each in calls.items()]
    found, echoed = json.loads((await (await client.send(batch))).raw)
    assert found["result"]["structuredContent"]["tools"][0]["name"] == "echo"
    assert json.loads(echoed["result"]["content"][0]["text"]) == {"text": PADDING}


async def test_a_worker_gets_the_variables_that_python_needs_and_no_others(start, backend):
    needed = {"LD_LIBRARY_PATH": "/opt/python/lib", "LC_ALL": "C.UTF-8", "LC_CTYPE": "C.UTF-8"}
    gateway = await start({"b": await backend()}, env=needed | {"API_TOKEN": "secret"})
    await (await gateway.client()).call("echo", {"text": PADDING})
    variables = workers_of(gateway)[0].environ()
    assert {name: variables[name] for name in variables.keys() - {"PATH", "LANG"}} == needed


async def test_an_approval_binds_large_arguments(start, backend):
    gateway = await start({"b": await backend()}, {"b": {"tools": {"echo": {"confirm": True}}}})
    client = await gateway.client(capabilities=EVERYTHING)
    params = {"name": "echo", "arguments": {"text": "é" * 40_000}}
    asked = (await client.rpc("tools/call", params)).result
    answered = {
        "requestState": asked["requestState"],
        "inputResponses": dict.fromkeys(asked["inputRequests"], YES),
    }
    swapped = params | answered | {"arguments": {"text": "è" * 40_000}}
    assert "invalid" in (await client.rpc("tools/call", swapped)).error["message"]
    assert (await client.rpc("tools/call", params | answered)).value == params["arguments"]


async def test_a_small_message_that_is_slow_to_check_moves_to_a_worker(start, backend, tmp_path):
    for number in range(20_000):
        (tmp_path / f"{number}.txt").touch()
    policy = {"tools": {"echo": {"arguments": {"path": {"under": str(tmp_path)}}}}}
    gateway = await start({"b": await backend()}, {"b": policy})
    arguments = {"path": f"{tmp_path}/Kunde-1.txt"}
    assert (await (await gateway.client()).call("echo", arguments)).value == arguments
    assert await gateway.metric(JOBS, result="done") == 1


async def test_many_uploads_are_slowed_and_not_refused_and_a_dead_worker_is_replaced(start, backend):
    gateway = await start({"b": await backend(quirks={"no_journal": True})})
    client, stranger = await gateway.client(), await gateway.client(tenant="globex")
    await stranger.call("echo")
    upload = {"padding": "x" * 3_500_000}
    answers = await asyncio.gather(*(client.call("echo", upload) for _ in range(12)))
    assert all(answer.value == upload for answer in answers)

    for worker in workers_of(gateway):
        worker.kill()
        await eventually(lambda worker=worker: not worker.is_running() or worker.status() == "zombie")
    assert (await client.call("echo", upload)).value == upload
    survivors = workers_of(gateway)
    assert survivors
    gateway.process.kill()
    await eventually(lambda: all(not each.is_running() or each.status() == "zombie" for each in survivors))
