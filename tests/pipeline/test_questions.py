"""Questions from backends, and the state that carries a call from round to round."""

import asyncio

import pytest

from tests.support.calls import ASK, FORM, LONG, SAMPLE, YES, retry
from tests.support.clients import EVERYTHING
from tests.support.waiting import eventually

ROOTS = {"method": "roots/list", "params": {}}
PAGE = {"mode": "url", "message": "Sign in", "url": "https://example.com/a", "elicitationId": "e1"}


@pytest.mark.parametrize("backend_era", ["modern", "legacy"])
async def test_state_is_sealed_bound_and_checked_against_policy_again(backend, start, backend_era):
    server, twin = await backend(backend_era), await backend(backend_era, prefix="twin_")
    gateway = await start(
        {"b": server, "twin": twin}, tenants={"hasty": {"limits": {"input_timeout": "300ms"}}}
    )
    alice, bob, namesake, hasty = [
        await gateway.client(user=user, tenant=tenant, capabilities=EVERYTHING)
        for user, tenant in (("alice", "acme"), ("bob", "acme"), ("alice", "globex"), ("alice", "hasty"))
    ]
    again, late = (
        retry(ASK, await alice.rpc("tools/call", ASK)),
        retry(ASK, await hasty.rpc("tools/call", ASK)),
    )
    state = again["requestState"]
    await asyncio.sleep(0.4)
    for client, params in [
        (bob, again),
        (namesake, again),
        (hasty, late),
        (alice, again | {"name": "twin_ask"}),
        (alice, again | {"name": "echo"}),
        (alice, again | {"arguments": {"rounds": []}}),
        *(
            (alice, again | {"requestState": bad})
            for bad in (state[:-2], state + "A", state[::-1], "é", "", "[]", 5, None)
        ),
    ]:
        assert (await client.rpc("tools/call", params)).error["code"] == -32602
    if backend_era == "legacy":
        await eventually(lambda: len(server.events("cancelled")) == 1)
    await gateway.reloading(lambda: gateway.write_policy("b", {"tools": {"echo": "allow"}}))
    assert "Unknown tool" in (await alice.rpc("tools/call", again)).error["message"]
    assert server.calls() == ["ask", "ask"]
    assert twin.calls() == []
    await gateway.reloading(lambda: gateway.write_policy("b", {"tools": {"ask": "allow"}}))
    resumed = await alice.rpc("tools/call", again)
    if backend_era == "legacy":  # The refusal stopped the call that was waiting in the backend.
        assert "expired or was already resumed" in resumed.error["message"]
        await eventually(lambda: len(server.events("cancelled")) == 2)
    else:
        assert resumed.value == [[YES]]


async def test_unanswered_questions_are_asked_again_and_a_parked_call_resumes_once(backend, start):
    server = await backend("legacy")
    client = await (await start({"b": server})).client(capabilities=EVERYTHING)
    params = {"name": "ask", "arguments": {"rounds": [[FORM, SAMPLE]]}}
    first = (await client.rpc("tools/call", params | {"inputResponses": {"question_1": YES}})).result
    assert "inputResponses" not in server.seen("tools/call")[0]["params"]
    form, sample = first["inputRequests"]
    partly = params | {"requestState": first["requestState"], "inputResponses": {form: YES, "stray": YES}}
    second = await client.rpc("tools/call", partly)
    assert list(second.result["inputRequests"]) == [sample]
    assert "already resumed" in (await client.rpc("tools/call", partly)).error["message"]
    assert (await client.rpc("tools/call", retry(params, second, {"model": "m"}))).value == [
        [YES, {"model": "m"}]
    ]
    assert server.calls() == ["ask"]


async def test_parked_calls_are_capped_oldest_out_first(backend, start):
    server = await backend("legacy")
    gateway = await start({"b": server}, limits={"user_parked": 2})
    client = await gateway.client(capabilities=EVERYTHING)
    retries = [retry(ASK, await client.rpc("tools/call", ASK)) for _ in range(3)]
    assert await gateway.metric("mcp_gateway_parked_calls") == 2
    await eventually(lambda: len(server.events("cancelled")) == 1)
    assert "expired" in (await client.rpc("tools/call", retries[0])).error["message"]
    assert [(await client.rpc("tools/call", each)).value for each in retries[1:]] == [[[YES]]] * 2


async def test_the_time_limit_leaves_out_the_user_but_spans_the_rounds(backend, start, era):
    gateway = await start(
        {"b": await backend("legacy")}, {"b": {"tools": {"ask": {"timeout": "1s"}, "echo": "allow"}}}
    )
    client = await gateway.client(era, capabilities=EVERYTHING)
    await client.call("echo")
    client.answerer = lambda question: asyncio.sleep(1.2, YES)
    assert (await client.rpc("tools/call", ASK)).value == [[YES]]
    client.answerer = lambda question: YES
    # Each round spends the 50 ms in which further questions are awaited.
    assert "took too long" in (await client.call("ask", {"rounds": [[FORM]] * 30})).failure


async def test_a_backend_cannot_ask_for_ever(backend, start, era):
    server = await backend("modern")
    client = await (await start({"b": server})).client(era, capabilities=EVERYTHING)
    client.answerer = lambda question: YES
    assert "after 100 rounds" in (await client.call("ask", {"rounds": [[FORM]] * 150})).failure
    assert len(server.calls()) == 101


async def test_relay_is_enforced_in_both_eras(backend, start, era):
    legacy, modern = (
        await backend("legacy", prefix="l_"),
        await backend("modern", prefix="m_", relay=["elicitation"]),
    )
    client = await (await start({"l": legacy, "m": modern})).client(era, capabilities=EVERYTHING)
    client.answerer = lambda question: YES
    script = {"method": FORM["method"], "params": PAGE | {"url": "javascript:alert(1)"}}
    for question in (ROOTS, script, {"method": "other/thing"}):
        assert (await client.call("l_ask", {"rounds": [[question]]})).value[0][0]["code"] == -32601
    assert "roots" not in legacy.seen("initialize")[0]["params"]["capabilities"]
    for question in (ROOTS, SAMPLE, script):
        assert "does not relay" in (await client.call("m_ask", {"rounds": [[question]]})).failure
    assert client.questions == []
    await client.call(
        "m_echo", inputResponses={"a": YES, "b": {"roots": []}, "c": {"Model": "m"}, "d": YES | {"roots": []}}
    )
    arrived = modern.seen("tools/call")[-1]["params"]
    assert arrived.get("inputResponses") == ({"a": YES} if era == "modern" else None)
    assert arrived["_meta"]["io.modelcontextprotocol/clientCapabilities"] == {
        "elicitation": EVERYTHING["elicitation"]
    }


@pytest.mark.parametrize("backend_era", ["modern", "legacy"])
async def test_a_question_that_the_client_cannot_answer(backend, start, backend_era):
    gateway = await start({"b": await backend(backend_era)})
    modern, legacy = [
        await gateway.client(era, capabilities={"elicitation": {}}) for era in ("modern", "legacy")
    ]
    for question, needed in (
        (SAMPLE, {"sampling": {}}),
        (FORM | {"params": PAGE}, {"elicitation": {"url": {}}}),
    ):
        arguments = {"rounds": [[question]], "insist": True}
        refused = await modern.call("ask", arguments)
        assert refused.status == 400
        assert refused.error["code"] == -32021
        assert refused.error["data"] == {"requiredCapabilities": needed}
        assert (await legacy.call("ask", arguments)).failure
    if backend_era == "legacy":
        assert (await modern.call("ask", {"rounds": [[SAMPLE]]})).value[0][0]["code"] == -32601


async def test_over_stdio_a_question_is_never_guessed_between_readers(backend, start):
    own, shared = await backend("legacy"), await backend("legacy", prefix="shared_", isolation="tenant")
    gateway = await start({"own": own, "shared": shared})
    one, two = [await gateway.client(capabilities=EVERYTHING, client=name) for name in ("one", "two")]
    one.log_level = two.log_level = "debug"
    running = await two.begin("tools/call", LONG)
    assert "cannot tell" in (await one.rpc("tools/call", ASK)).value[0][0]["message"]
    line = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "error", "data": "x"}}
    for name in ("emit", "shared_emit"):
        assert not (await one.call(name, {"messages": [line]})).is_stream
    assert len(running.messages) == 1
    assert (await one.call("shared_ask", ASK["arguments"])).value[0][0]["code"] == -32601
    assert shared.seen("initialize")[0]["params"]["capabilities"].keys() == {"extensions"}


async def test_a_call_does_not_wait_for_a_question_that_is_held_by_one_that_has_ended(backend, start):
    server = await backend("legacy")
    gateway = await start({"b": server})
    client, helper = await gateway.client(capabilities=EVERYTHING), await gateway.client()
    client.answerer = lambda question: YES
    wait = {"name": "sleep", "arguments": {"seconds": 600}}
    await client.call("ask", {"rounds": []})  # A tool that has run without asking is the last guess.
    quiet = asyncio.create_task(client.once("tools/call", wait))
    await eventually(lambda: "sleep" in server.calls())
    ending = {"jsonrpc": "2.0", "id": server.seen("tools/call")[-1]["id"], "result": {"content": []}}
    asking = asyncio.create_task(client.rpc("tools/call", ASK))
    wrongly_asked = await quiet
    assert wrongly_asked.result["resultType"] == "input_required"

    # Nobody answers there, and the backend finishes that call.
    await helper.call("emit", {"messages": [ending]})
    assert (await asking).value == [[YES]]
    assert (await client.rpc("tools/call", retry(wait, wrongly_asked, YES))).result["content"] == []
    assert len(server.seen(None)) == 1, "the backend got two answers to one question"


async def test_a_required_url_becomes_a_question_or_stays_an_error(backend, start):
    server = await backend("legacy")
    gateway = await start({"b": server})
    modern, legacy = [await gateway.client(era, capabilities=EVERYTHING) for era in ("modern", "legacy")]
    params = {
        "name": "fail",
        "arguments": {"error": {"code": -32042, "message": "Connect", "data": {"elicitations": [PAGE]}}},
    }
    asked = await modern.rpc("tools/call", params)
    shown = {"mode": "url", "message": "[b] Sign in", "url": PAGE["url"], "_meta": {"gateway/backend": "b"}}
    assert list(asked.result["inputRequests"].values()) == [{"method": FORM["method"], "params": shown}]
    assert not any(key.startswith("gateway/") for key in asked.result)
    assert (
        "did not open"
        in (await modern.rpc("tools/call", retry(params, asked, {"action": "decline"}))).failure
    )
    await modern.rpc("tools/call", retry(params, asked, {"action": "accept"}))
    assert [message["params"] for message in server.seen("tools/call")] == [params, params]

    stream = await legacy.listen()
    error = (await legacy.rpc("tools/call", params)).error
    assert error == {
        "code": -32042,
        "message": "Connect",
        "data": {"elicitations": [shown | {"elicitationId": "e1"}]},
    }
    done = {
        "jsonrpc": "2.0",
        "method": "notifications/elicitation/complete",
        "params": {"elicitationId": "e1"},
    }
    assert not (await modern.call("emit", {"messages": [done]})).is_stream
    assert await eventually(lambda: stream.messages) == [done]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_between_legacy_peers_errors_withdrawals_and_cancellations_arrive(backend, start, transport):
    server = await backend("legacy", transport)
    client = await (await start({"b": server})).client("legacy", capabilities=EVERYTHING)
    client.answerer = lambda question: {"error": {"code": -1, "message": "User rejected"}}
    assert (await client.rpc("tools/call", ASK)).value == [[{"code": -1, "message": "User rejected"}]]

    client.answerer = None
    moved_on = await client.call("emit", {"messages": [{"jsonrpc": "2.0", "id": "x", **FORM}], "wait": 0.5})
    question, withdrawal, _ = moved_on.messages
    assert withdrawal["params"] == {"requestId": question["id"]}
    assert moved_on.text == "emitted"

    waiting = await client.begin("tools/call", ASK, id="mine")
    await eventually(lambda: waiting.messages)
    await client.notify("notifications/cancelled", {"requestId": "mine"})
    await eventually(lambda: server.events("cancelled"))


async def test_a_question_outlives_the_call_that_it_was_wrongly_put_on(backend, start):
    gateway = await start({"b": await backend("legacy")})
    client = await gateway.client("legacy", capabilities=EVERYTHING)
    await client.call("echo")
    await client.call("ask", {"rounds": [[]]})  # Having asked nothing, it is now the less likely one.
    bystander = await client.begin("tools/call", LONG, id="bystander")
    asking = asyncio.create_task(client.rpc("tools/call", ASK))
    await eventually(lambda: bystander.params(FORM["method"]))
    client.answerer = lambda question: YES
    await client.notify("notifications/cancelled", {"requestId": "bystander"})
    assert (await asking).value == [[YES]]

    await client.call("sleep", {"seconds": 0})
    known_silent = await client.begin("tools/call", LONG)
    assert (await client.rpc("tools/call", ASK)).value == [[YES]]
    assert known_silent.params(FORM["method"]) == []


async def test_a_question_is_not_handed_over_to_another_client(backend, start):
    server = await backend("legacy")
    gateway = await start({"b": server})
    one, other = [await gateway.client("legacy", capabilities=EVERYTHING, client=name) for name in "ab"]
    running = await one.begin("tools/call", LONG, id="long")
    await one.call("emit", {"messages": [{"jsonrpc": "2.0", "id": "asked", **FORM}]})
    await eventually(lambda: running.params("elicitation/create"))
    others = await other.begin("tools/call", LONG)
    await one.notify("notifications/cancelled", {"requestId": "long"})
    await eventually(lambda: any(message["id"] == "asked" for message in server.seen(None)), 5)
    assert others.params("elicitation/create") == []
