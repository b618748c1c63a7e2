"""The guards hold when descriptors run short, a log's reader is stuck, or our own code raises."""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gateway.base.tasks import FAILURES, supervise
from tests.support.gateway import COMMAND, Gateway
from tests.support.waiting import eventually, is_listening


@pytest.fixture
async def launch(tmp_path):
    """As `start`, by a command line of the test's own, which the arguments of `serve` follow."""
    started = []

    async def make(command, backends, stuck=False):
        started.append(gateway := Gateway(tmp_path / "gateway", backends))
        with open(gateway.folder / "log.txt", "wb") as log:
            output = subprocess.PIPE if stuck else log
            gateway.process = subprocess.Popen(
                [*command, "serve", "-c", gateway.config_file], stdout=output, stderr=subprocess.STDOUT
            )
        await eventually(lambda: is_listening(gateway.admin_port), 60)
        return gateway

    yield make
    for gateway in started:
        (gateway.folder / "log.txt").write_text("")  # Here a traceback may be what was wanted.
        await gateway.close()


async def test_a_flood_of_idle_connections_leaves_descriptors_for_the_guards(launch, backend):
    server = await backend()
    gateway = await launch(["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", COMMAND], {"b": server})
    alice, bob = await gateway.client(user="alice"), await gateway.client(user="bob")
    assert (await alice.call("echo")).value == {}
    with ExitStack() as flood:
        for port in [gateway.port, gateway.admin_port] * 300:
            flood.enter_context(socket.create_connection(("127.0.0.1", port)))
        await eventually(lambda: flood_is_in(gateway))
        assert (await gateway.get(gateway.admin + "/healthz"))[0] == 200
        gateway.run("revoke", "--tenant", "acme", "--user", "alice")
        await gateway.reaches("mcp_gateway_revocations", 1)
        assert (await alice.call("echo")).status == 401
        assert (await bob.call("echo")).value == {}
        await gateway.reloading(lambda: gateway.write_policy("b", {"tools": {"sleep": "allow"}}))
        assert "Unknown tool" in (await bob.call("echo")).error["message"]
    assert "Traceback" not in gateway.log


async def flood_is_in(gateway):
    """A new connection to each port is taken after all that came before it."""
    for port in (gateway.port, gateway.admin_port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
        answer = await reader.read()
        writer.close()
        if not answer.startswith(b"HTTP/1.1"):
            return False
    return True


async def test_a_stuck_reader_of_the_log_stalls_nothing(launch, backend):
    server = await backend()
    noise = 'i=0; while [ $((i += 1)) -le 49 ]; do printf "%02000d\\n" 0; done >&2; exec "$@"'
    noisy = {"command": "sh", "args": ["-c", noise, "sh", server.config["command"], *server.config["args"]]}
    gateway = await launch([COMMAND], {"b": noisy}, stuck=True)
    for user in ("alice", "bob", "carol"):
        assert (await (await gateway.client(user=user)).call("b_echo")).value == {}
    assert (await gateway.get(gateway.admin + "/healthz"))[0] == 200
    assert await gateway.stop() == 0
    with gateway.process.stdout as output:
        assert 20 < output.read().count(b"0" * 2000) < 3 * 49


BROKEN = """
import sys
from unittest import mock
from gateway.cli import main
with mock.patch({!r}, side_effect=KeyError("private")):
    main()
"""


@pytest.mark.parametrize(
    ("broken", "method", "decision"),
    [
        ("gateway.protocol.legacy._tool", "tools/list", "deny"),
        ("gateway.protocol.legacy._fit_tool_result", "tools/call", "allow"),
        ("gateway.policy.policies.Policies.decide", "tools/call", "deny"),
        ("gateway.clients.legacy.adapter.LegacyClientAdapter._ping", "ping", "deny"),
    ],
)
async def test_a_bug_is_audited_as_internal_and_answered_as_an_error(
    launch, backend, broken, method, decision
):
    gateway = await launch([sys.executable, "-c", BROKEN.format(broken)], {"b": await backend()})
    client = await gateway.client("legacy", version="2025-03-26")
    message = client.message(method, {"name": "echo"})
    for body in (message, [message]):
        answer = await (await client.send(body))
        assert b"The gateway failed on this request" in answer.raw
        assert b"private" not in answer.raw
    await gateway.audited(method="batch")
    lines = [line for line in gateway.audit_lines() if line["method"] == method]
    assert [(line["decision"], line["outcome"]) for line in lines] == [(decision, "internal")] * 2
    await eventually(lambda: "KeyError: 'private'" in gateway.log)


async def test_a_malformed_keyword_that_its_draft_ignores_costs_no_other_tool(start, backend, era):
    """Draft 7 ignores all that stands beside `$ref`, so checking the schema does not find it."""
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "$ref": "#/definitions/a",
        "properties": ["x"],
        "definitions": {"a": {"type": "object"}},
    }
    odd = await backend(tools=[{"name": "odd", "inputSchema": schema}])
    gateway = await start({"a": odd, "b": await backend(prefix="b_")})
    assert {"echo", "b_echo"} <= set(await (await gateway.client(era)).names())
    assert "Traceback" not in gateway.log


async def test_one_malformed_tool_costs_no_other(start, backend, era):
    tools = [
        {"name": "no_object", "inputSchema": {"type": "string"}},
        {"name": "loop", "inputSchema": {"type": "object", "$ref": "#"}},
    ]
    gateway = await start({"a": await backend(tools=tools), "b": await backend(prefix="b_")})
    names = await (await gateway.client(era)).names()
    assert {"echo", "b_echo"} <= set(names)
    assert not {"no_object", "loop"} & set(names)
    assert await gateway.metric("mcp_gateway_tools_withheld_total", reason="invalid") == 2


async def test_a_supervised_task_is_counted_and_restarted_until_it_returns():
    attempts = []

    async def work():
        attempts.append(None)
        if len(attempts) < 3:
            raise ValueError

    await supervise("test", work)
    assert len(attempts) == 3
    counted = [sample.value for sample in FAILURES.collect()[0].samples if sample.labels["task"] == "test"]
    assert counted[0] == 2
