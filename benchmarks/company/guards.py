"""Calls under flow rules, approvals and outside checks, and a child's use of the network."""

import functools
import secrets
import sys
from collections import deque
from contextlib import closing, suppress
from typing import Any

from benchmarks.backend import Json
from benchmarks.client import Client, Failure, ToolError, expect
from benchmarks.company.site import OPERATOR, PEOPLE, Site, company_row
from benchmarks.company.timing import Stopwatch
from benchmarks.confinement import SINK
from benchmarks.rig import ALL_CORES, ALLOW_ALL, free_port, stdio_backend
from benchmarks.run import Run
from benchmarks.work import KIB, MIB, large_argument, large_result, new_tag, size_name, small_call, texts
from tests.approvals.office import link_in
from tests.console.browsing import csrf_of
from tests.support.services import Posted, Service

BACKEND = stdio_backend("modern", "--extra-tools", "2") | {"isolation": "shared", "prefix": ""}
FLOW_POLICY = {
    "tools": {
        "echo": {"private": False},
        "fetch": {"untrusted": True, "private": True},
        "store": {"outbound": True, "private": False},
        "tool_0": {"untrusted": True, "private": True},
        "tool_1": {"outbound": True, "private": False},
    }
}


async def _settings_for(site: Site, place: str) -> Json:
    """Returns the settings that keep marks and approvals in that place."""
    if place == "one process":
        return {}
    port, _ = await site.rig.redis()
    return {"redis": f"redis://127.0.0.1:{port}", "secret": secrets.token_hex(32)}


async def flows(run: Run) -> None:
    for place in ("one process", "Redis"):
        with company_row(run, f"Flow rules, {place}") as site:
            settings = await _settings_for(site, place)
            async with site.serve({"bench": BACKEND}, FLOW_POLICY, **settings) as watch:
                await _flow_steps(site, watch)


async def _flow_steps(site: Site, watch: Stopwatch) -> None:
    clean, marked, tokens = site.client(0), site.client(1), [site.client(n).token for n in range(2, PEOPLE)]
    await small_call(clean)  # It starts the backend.
    await watch.time("a tool with no label", lambda: small_call(clean))
    await watch.time("outbound, not marked", lambda: small_call(clean, "tool_1"))

    async def mark_another() -> None:
        marked.token = tokens.pop()
        await _framed(marked, "tool_0")

    await watch.time("untrusted, which marks a new person", mark_another, len(tokens) - 1, len(tokens) - 1)
    await watch.time("untrusted, already marked", lambda: _framed(marked, "tool_0"))
    await watch.time("outbound, marked, with the question and its answer", lambda: _confirmed(marked))
    await watch.time(f"outbound, not marked, beside {PEOPLE} who are", lambda: small_call(clean, "tool_1"))
    await watch.time("untrusted, 1 MiB result", lambda: _framed(marked, "fetch", shape="text", size=MIB))
    await watch.time("outbound, 1 MiB argument", functools.partial(large_argument("text", MIB), clean))


async def _framed(client: Client, tool: str, **arguments: Any) -> None:
    """The gateway puts untrusted text between tags."""
    tag = new_tag()
    text = "".join(texts(await client.call(tool, tag=tag, **arguments)))
    expect(f"\n{tag}\n</untrusted-" in text, True)
    expect(len(text) > arguments.get("size", 0) // 2, True)


async def _confirmed(client: Client) -> None:
    tag = new_tag()
    params = {"name": "tool_1", "arguments": {"tag": tag}}
    asked = await client.rpc("tools/call", params)
    expect(asked.get("resultType"), "input_required")
    answers = dict.fromkeys(asked["inputRequests"], {"action": "accept", "content": {}})  # noqa: RUF024
    retry = params | {"inputResponses": answers, "requestState": asked["requestState"]}
    expect(texts(await client.rpc("tools/call", retry)), [tag])


async def approvals(run: Run) -> None:
    note = "A round trip is the call, the approver's page, their yes, and the call again."
    policy = {"tools": {"echo": {"approve": {"groups": ["platform"]}}, "tool_0": "allow"}}
    for place in ("one process", "Redis"):
        with company_row(run, f"Approvals, {place}", note) as site:
            settings = await _settings_for(site, place)
            async with site.serve({"bench": BACKEND}, policy, approvals={"wait": "1ms"}, **settings) as watch:
                await _approval_steps(site, watch)


async def _approval_steps(site: Site, watch: Stopwatch) -> None:
    client = site.client(1)
    await small_call(client, "tool_0")  # It starts the backend.
    await site.open(OPERATOR, "approvals", "")  # It signs the browser in.

    async def round_trip(padding: int) -> None:
        tag = new_tag().ljust(padding, ".")
        page = await site.open(OPERATOR, await _pending(client, tag), tag[:20])
        await site.browser(OPERATOR).post(page.url, data={"choice": "approve"} | csrf_of(page))
        expect(texts(await client.call("echo", tag=tag)), [tag])

    await watch.time("a round trip", lambda: round_trip(0), most=20)
    await watch.time("a round trip, 60 KiB of arguments", lambda: round_trip(60 * KIB), most=20)
    for person in range(2, PEOPLE + 2):
        with closing(site.client(person)) as other:
            await _pending(other, new_tag().ljust(KIB, "."))
    waiting = f"while {PEOPLE} calls wait"
    await watch.time(f"a round trip {waiting}", lambda: round_trip(0), most=20)
    for path in ("approvals", "console/approvals", "me"):
        await watch.time(
            f"URL/{path} {waiting}", functools.partial(site.open, OPERATOR, path, "approv"), 3, 10
        )


async def _pending(client: Client, tag: str) -> str:
    """Returns the link for the approver."""
    connection = await client.begin("tools/call", {"name": "echo", "arguments": {"tag": tag}})
    with suppress(ToolError):
        await client.result(connection)
        raise Failure("a call was made with no approval")
    return link_in(texts(connection.messages()[-1]["result"])[0])


async def checks(run: Run) -> None:
    note = "The time includes the service's own work. It answers at once, and allows everything."
    scanned = {name: {"checks": ["scanner"]} for name in ("tool_1", "fetch", "store")}
    policy = {"tools": {"echo": "allow", "tool_0": {"checks": ["engine"]}} | scanned}
    with company_row(run, "Outside checks", note) as site:
        async with Service(_allow) as service:
            service.posted = deque(maxlen=1)
            stages = ["arguments", "result"]
            services = {
                "engine": {"type": "authzen", "url": service.url},
                "scanner": {"type": "webhook", "url": f"{service.url}/scan", "secret": "s", "stages": stages},
            }
            async with site.serve({"bench": BACKEND}, policy, checks=services) as watch:
                client = site.client(0)
                await small_call(client)  # It starts the backend.
                await watch.time("no check", lambda: small_call(client))
                await watch.time("AuthZEN", lambda: small_call(client, "tool_0"))
                await watch.time("a webhook for arguments and result", lambda: small_call(client, "tool_1"))
                for shape in ("text", "records"):
                    for part, work in (("result", large_result), ("argument", large_argument)):
                        step = functools.partial(work(shape, MIB), client)
                        await watch.time(f"the same, 1 MiB of {shape} as {part}", step)


def _allow(posted: Posted) -> Json:
    return {"allow": True} if posted.path == "/scan" else {"decision": True}


async def egress(run: Run) -> None:
    note = "Each is one call of a tool, whose child opens connections on loopback and sends on each."
    with company_row(run, "A child's network", note) as site:
        port = free_port()
        await site.rig.start([sys.executable, "-c", SINK, port], port, ALL_CORES)
        allowed = f"127.0.0.1:{port}"
        others = [f"service-{number}.example:443" for number in range(100)]
        others += [f"192.0.2.{number}:443" for number in range(100)]
        sandboxes = {
            "sandbox off": "off",
            "one rule": {"network": [allowed]},
            "201 rules": {"network": [*others, allowed]},
        }
        backends = {
            f"b{number}": BACKEND | {"prefix": f"b{number}_", "sandbox": sandbox}
            for number, sandbox in enumerate(sandboxes.values())
        }
        async with site.serve(backends, ALLOW_ALL) as watch:
            client = site.client(0)
            for number, name in enumerate(sandboxes):
                call = functools.partial(small_call, client, f"b{number}_echo")
                await call()  # It starts the backend.
                for connections, size in ((1, KIB), (100, KIB), (1, 256 * MIB)):
                    step = functools.partial(call, port=port, connections=connections, bytes=size)
                    await watch.time(f"{name}: {connections} of {size_name(size)}", step, most=100)
