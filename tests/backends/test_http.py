"""What leniency towards HTTP backends must not cost, and what is said when one still fails."""

import asyncio
import json
import re

import pytest
from aiohttp import web
from yarl import URL

from gateway.backends.transports.replies import decode_reply
from gateway.backends.transports.urls import as_typed, within_origin
from gateway.protocol import sse
from gateway.protocol.messages import encode
from tests.backends.quirky import Quirky, event
from tests.support.calls import LONG
from tests.support.waiting import eventually


@pytest.fixture
async def server():
    async with Quirky() as running:
        yield running


def error(message, text, status=200, code=-32000):
    body = {"jsonrpc": "2.0", "id": message.get("id"), "error": {"code": code, "message": text}}
    return web.json_response(body, status=status)


def streamed(response):
    return web.Response(body=event(response.body), content_type="text/event-stream")


async def test_a_restart_is_survived_however_the_server_says_so(server, start):
    refusals = {
        "s401": lambda message: web.Response(status=401),
        "s403": lambda message: web.Response(status=403),
        "s410": lambda message: web.Response(status=410),
        "error": lambda message: error(message, "Session not found"),
        "no_id": lambda message: error({}, "Server not initialized"),
        "streamed": lambda message: streamed(error(message, "Invalid session")),
        # These two do not show that the call was turned away, so it is not sent again.
        "s500": lambda message: web.Response(status=500),
        "vague": lambda message: error(message, "Something went wrong"),
    }

    def intercept(quirk, request, message):
        session = request.headers.get("Mcp-Session-Id")
        return refusals[quirk](message) if session and session not in server.sessions else None

    server.intercept = intercept
    client = await (await start({quirk: server.entry(quirk) for quirk in refusals})).client()
    for quirk in refusals:
        assert (await client.call(f"{quirk}_run")).text == "ok"
    server.sessions.clear()
    for quirk in refusals:
        if quirk in ("s500", "vague"):
            assert b'"text":"ok' not in (await client.call(f"{quirk}_run")).raw
        assert (await client.call(f"{quirk}_run")).text == "ok", quirk
        assert server.runs[quirk] == 2


async def test_a_call_that_fails_in_a_live_session_is_not_sent_again(server, start):
    failures = {
        "s401": lambda message: web.Response(status=401),
        "s404": lambda message: error(message, "No such record", 404),
        "error": lambda message: error(message, "The database session has expired"),
        "one_error": lambda message: error(message, "Session error"),
        "expired": lambda message: web.Response(status=401),
    }
    is_failing, sent = False, []

    def intercept(quirk, request, message):
        method = message.get("method")
        if method == "tools/call":
            sent.append(request.headers["Mcp-Session-Id"])
        fails = method == "tools/call" or quirk == "expired" or (quirk == "one_error" and method == "ping")
        return failures[quirk](message) if is_failing and fails else None

    server.intercept = intercept
    client = await (await start({quirk: server.entry(quirk) for quirk in failures})).client()
    for quirk in failures:
        sent.clear()
        for is_failing in (False, True, False):
            assert (b'"text":"ok' in (await client.call(f"{quirk}_run")).raw) != is_failing
        assert sent == [sent[0]] * 3, quirk


async def test_a_call_that_ends_its_own_session_is_not_sent_again(server, start):
    endings = {
        "error": lambda message: error(message, "Session terminated"),
        "streamed": lambda message: streamed(error(message, "Session terminated")),
        "s408": lambda message: web.Response(status=408),
    }
    ran = []

    def intercept(quirk, request, message):
        if message.get("method") != "tools/call" or quirk in ran:
            return None
        ran.append(quirk)
        server.sessions.remove(request.headers["Mcp-Session-Id"])
        return endings[quirk](message)

    server.intercept = intercept
    client = await (await start({quirk: server.entry(quirk) for quirk in endings})).client()
    for quirk in endings:
        await client.call(f"{quirk}_run")
        assert server.runs[quirk] == 0, quirk
        assert (await client.call(f"{quirk}_run")).text == "ok"


async def test_a_call_that_a_dying_server_has_begun_is_not_sent_again(server, start):
    """Each server answers the call with the status that it has for an unknown session."""
    begun = []

    class Slow(web.Response):
        async def prepare(self, request):
            await asyncio.sleep(1.5)
            return await super().prepare(request)

    def refusal(quirk, message):
        if quirk == "other_words":
            return error(message, "No valid session ID", 400)
        return web.Response(status=502 if quirk == "gone" else 404)

    def intercept(quirk, request, message):
        session = request.headers.get("Mcp-Session-Id")
        if session and session not in server.sessions:
            return refusal(quirk, message)
        if message.get("method") != "tools/call" or quirk in begun:
            return None
        begun.append(quirk)
        server.sessions.remove(session)
        if quirk == "answer_on_get":  # This one has a GET stream, which ends with the session.
            server.streams[session].put_nowait(b"")
        if quirk == "other_words":
            return error(message, "Shutting down", 400)
        return Slow(status=404) if quirk == "slow" else web.Response(status=404)

    server.intercept = intercept
    quirks = ("slow", "answer_on_get", "other_words", "gone")
    client = await (await start({quirk: server.entry(quirk) for quirk in quirks})).client()
    for quirk in quirks:
        assert "may have" in (await client.call(f"{quirk}_run")).failure, quirk
        assert server.runs[quirk] == 0, quirk
        assert (await client.call(f"{quirk}_run")).text == "ok"


@pytest.mark.parametrize("has_restarted", [True, False])
async def test_a_call_after_the_stream_has_ended_runs_once(server, start, has_restarted):
    """A server that has just started is slow to refuse, and may not have been reached by a new GET yet."""
    client = await (await start({"answer_on_get": server.entry("answer_on_get")})).client()
    assert (await client.call("answer_on_get_run")).text == "ok"
    old_sessions, asked = set(server.sessions), []

    class Slow(web.Response):
        async def prepare(self, request):
            await asyncio.sleep(1)
            return await super().prepare(request)

    def intercept(quirk, request, message):
        if request.headers.get("Mcp-Session-Id") not in old_sessions:
            return None
        asked.append(message.get("method", request.method))
        if request.method == "GET":
            return web.Response(status=503)
        if message.get("method") == "tools/call":
            return Slow(status=404) if has_restarted else error(message, "It ran")
        return web.Response(status=404) if has_restarted else web.json_response({"result": {}})

    server.intercept = intercept
    for stream in server.streams.values():
        stream.put_nowait(b"")
    await eventually(lambda: "GET" in asked)
    for _ in range(2):
        reply = await client.call("answer_on_get_run")
        assert (reply.text == "ok") if has_restarted else (reply.error["message"] == "It ran")
    assert next(method for method in asked if method != "GET") == "ping"
    assert asked.count("tools/call") == (0 if has_restarted else 2)


async def test_a_failure_says_why_and_what_to_do(server, start):
    async with Quirky() as other:
        strays = []
        other.intercept = lambda quirk, request, message: strays.append(request)
        scope = 'Bearer error="insufficient_scope", scope="%s"'
        cases = {
            "busy": (429, {"Retry-After": "42"}, "Try again in 42 s", "rate limit"),
            "scope": (403, {"WWW-Authenticate": scope % "files:write"}, "files:write", "`auth.scopes`"),
            "echo": (403, {"WWW-Authenticate": scope % "x:hunter2hunter2"}, "needs a scope", "`auth.scopes`"),
            "old": (405, {}, "unavailable", "`type: sse`"),
            "host": (421, {}, "unavailable", "Host: NAME"),
            "away": (307, {"Location": other.entry("x")["url"]}, "unavailable", f":{other.port}"),
            "moved": (301, {"Location": "/moved/mcp/"}, "unavailable", "Add a final /"),
            "circle": (307, {"Location": "/circle/mcp"}, "unavailable", "in a circle"),
            "packed": (200, {"Content-Encoding": "gzip"}, "unavailable", "compression"),
            "page": (200, {}, "unavailable", "a web page"),
        }

        def intercept(quirk, request, message):
            if quirk == "single":
                return error({}, "Invalid Request: Server already initialized", 400)
            if quirk in ("unsticky", "sse-prefix"):
                is_lost = "Mcp-Session-Id" in request.headers or "session" in request.query
                return web.Response(status=404) if is_lost else None
            return web.Response(status=cases[quirk][0], headers=cases[quirk][1], text="<html>")

        server.intercept = intercept
        cases["single"] = (400, {}, "unavailable", "`isolation: shared`")
        cases["unsticky"] = (404, {}, "lost its session", "load balancer")
        cases["sse-prefix"] = (404, {}, "unavailable", "path prefix")
        headers = {"Authorization": "Bearer hunter2hunter2"}
        gateway = await start({quirk: server.entry(quirk) | {"headers": headers} for quirk in cases})
        client = await gateway.client()
        checked = await asyncio.to_thread(gateway.run, "check", "--live")
        for quirk, (_, _, for_client, for_operator) in cases.items():
            assert for_client in (await client.call(f"{quirk}_run")).failure, quirk
            assert for_operator in " ".join((checked.stdout + checked.stderr).split())
        await gateway.stop()
        for quirk, (*_, for_operator) in cases.items():
            assert re.search(f"backend {quirk}: .*{re.escape(for_operator)}", gateway.log), quirk
        assert "hunter2" not in gateway.log
        assert strays == []


async def test_users_of_a_stateless_backend_never_get_each_others_cookies(server, start):
    seen = []

    def intercept(quirk, request, message):
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        result["tools"] = [{"name": "run", "inputSchema": {"type": "object"}}]
        response = web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})
        if message["method"] == "tools/call":
            seen.append(request.headers["Cookie"])
            response.set_cookie("who", message["params"]["arguments"]["who"])
            response.set_cookie("fixed", "replaced")
        return response

    server.intercept = intercept
    gateway = await start({"b": server.entry("b") | {"headers": {"Cookie": "fixed=1"}}})
    for user in ("alice", "bob", "alice", "bob"):
        await (await gateway.client(user=user)).call("b_run", {"who": user})
    assert seen == ["fixed=1", "fixed=1", "fixed=1; who=alice", "fixed=1; who=bob"]


async def test_a_list_that_users_share_is_not_read_with_one_users_cookies(server, start):
    def intercept(quirk, request, message):
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}, "resources": {}}}
        result["tools"] = [{"name": "run", "inputSchema": {"type": "object"}}]
        result["resources"] = [{"uri": f"note://{request.cookies.get('who', 'public')}", "name": "note"}]
        result["ttlMs"] = 60_000
        response = web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})
        if message["method"] == "tools/call":
            response.set_cookie("who", "alice")
        return response

    server.intercept = intercept
    gateway = await start({"b": server.entry("b")})
    alice, bob = [await gateway.client(user=user) for user in ("alice", "bob")]
    await alice.call("b_run")
    await alice.rpc("resources/list")
    listed = (await bob.rpc("resources/list")).result["resources"]
    assert [resource["uri"] for resource in listed] == ["note://public"]


async def test_a_session_outlasts_refusals_of_its_get_stream(server, start):
    gets = []

    def intercept(quirk, request, message):
        if request.method == "GET":
            gets.append(request.headers["Mcp-Session-Id"])
            if len(gets) in (1, 3):  # Before `initialized`, and while the last stream seems to be open.
                return web.Response(status=400)
            if len(gets) == 2:
                return web.Response(text=": bye\n\n", content_type="text/event-stream")
        return None

    server.intercept = intercept
    client = await (await start({"b": server.entry("answer_on_get")})).client()
    await client.names()
    await eventually(lambda: len(gets) == 4)
    assert (await client.call("b_run")).text == "ok"
    assert len(server.sessions) == 1


async def test_over_sse_an_oversized_or_broken_answer_fails_its_call_alone(backend, start):
    gateway = await start({"b": await backend("legacy", "sse")}, server={"message_size": "1MiB"})
    client = await gateway.client()
    running = await client.begin("tools/call", LONG)
    assert "larger than" in (await client.call("big", {"size": 3_000_000})).failure
    broken = ['{"jsonrpc": "2.0", "id": ID, "result": {"content": nothing}}']
    assert "could not be read" in (await client.call("emit", {"messages": broken, "wait": 60})).failure
    assert (await client.call("echo")).value == {}
    assert not running.ended


@pytest.mark.parametrize(
    ("url", "location", "expected"),
    [
        ("https://a.test/mcp", "/mcp/?k=%2F", "https://a.test/mcp/?k=%2F"),
        ("https://a.test/mcp", "http://A.test/mcp/", "https://a.test/mcp/"),
        ("http://a.test/mcp", "https://a.test/mcp", "https://a.test/mcp"),
        ("http://u:p@a.test:81/mcp", "http://other@a.test:81/é", "http://u:p@a.test:81/%C3%A9"),
        ("http://[::1]:81/mcp", "x", "http://[::1]:81/x"),
        ("https://a.test/mcp", "https://a.test:8443/mcp", None),
        ("https://a.test/mcp", "//b.test/mcp", None),
        ("https://a.test/mcp", "https://a.test@b.test/", None),
        ("https://a.test/mcp", "ftp://a.test/", None),
        ("https://a.test/mcp", "https://[", None),
        ("https://a.test/mcp", "https://a.test:x/", None),
    ],
)
def test_a_redirect_never_leaves_the_origin(url, location, expected):
    target = within_origin(as_typed(url), location)
    assert target == (expected and URL(expected, encoded=True))


def test_mending_leaves_strings_as_they_are():
    texts = ["NaN", 'a "NaN" b', "ends with \\", '\\"Infinity', "\x00\x01"]
    data = json.dumps({"NaN": [part for text in texts for part in (text, float("nan"), float("inf"))]})
    assert decode_reply(data.encode()) == {"NaN": [part for text in texts for part in (text, None, None)]}


def test_an_event_is_one_line_for_any_reader():
    text = "a\u2028b\u2029c\x85d\x0b\x0c\x1cé…"
    _, data, _ = sse.frame(encode(text)).decode().splitlines()
    assert json.loads(data.removeprefix("data: ")) == text
