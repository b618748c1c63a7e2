"""The commands that see and steer a running gateway."""

import asyncio
import csv
import json
import os
import signal
import subprocess

import psutil

from gateway.ops.api import operations
from gateway.ops.api.signing import sign
from gateway.ops.operator import Operator
from gateway.ops.reports import ActivityRequest, BackendRequest
from tests.ops.helpers import ask, history, report, run
from tests.support.calls import LONG, pid_of
from tests.support.gateway import COMMAND
from tests.support.waiting import eventually

POLICY = """
backend: b
tools:
  whoami: allow
  fail: allow
  echo:
    groups: [staff]
    unless: {groups: [temps]}
    arguments: {path: {under: /srv, optional: true}}
    redact: [email]
  "=cmd*": allow
"""
HOSTILE = "=1+1\x1b[2J\u202e"


async def is_on_record(gateway, user):
    return (await run(gateway, "access", "--user", user)).exit_code == 0


async def test_an_operator_finds_out_who_did_what_and_why_they_were_refused(start, backend):
    hostile_tool = {"name": "=cmd|x", "inputSchema": {"type": "object"}}
    gateway = await start({"b": await backend(tools=[hostile_tool], prefix=None)}, {"b": POLICY})
    alice = await gateway.client(user="u1", groups=["staff"], claims={"email": "alice@example.com"})
    bob = await gateway.client(user="u2", groups=["sales", "=sum"])
    pid = await pid_of(alice, "b_whoami")
    await alice.call("b_echo", {"to": "x@example.com and y@example.com"})
    await alice.call("b_echo", {"path": "/etc/secret-name"})
    assert (await bob.call("b_echo")).error["message"] == "Unknown tool: b_echo"
    await bob.call(HOSTILE)
    await eventually(lambda: is_on_record(gateway, "u2"))
    await eventually(lambda: history(gateway, "--outcome", "unknown_name"))

    allowed, by_argument = await history(gateway, "--user", "alice@example.com", "--tool", "echo")
    assert allowed["redactions"] == 2
    assert "groups" not in allowed
    assert by_argument["detail"] == "the argument `path` fails the rule at b.yaml:9"
    by_group, unknown = await history(gateway, "--user", "u2", "--denied", "--since", "1h")
    assert by_group["groups"] == ["=sum", "sales"]
    assert by_group["detail"].endswith("the grant at b.yaml:6 needs one of the groups [staff]")
    assert unknown["detail"] == "No tool or prompt of that name is offered to this user."
    assert unknown["tool"] == HOSTILE
    assert by_group in gateway.audit_lines()
    assert await history(gateway, "--denied", "--limit", "1") == [unknown]
    for options in ([], ["--json"]):
        printed = (await run(gateway, "audit", *options)).stdout
        assert printed.isascii()
        assert "\x1b" not in printed
        assert "api/" not in printed
    table = (await run(gateway, "audit", "--denied")).stdout
    assert "needs one of the groups [staff]" in table
    assert table.count(". Their groups: [") == table.count("Their groups") == 3

    activity = await ask(gateway, operations.ACTIVITY, ActivityRequest(seconds=7200, step=3600))
    assert sum(each.calls for each in activity.intervals) == activity.total.calls == 5
    assert activity.refusals == {"argument_rule": 1, "policy": 1, "unknown_name": 1}
    assert activity.by_backend["b"].median_ms > 0

    def names(access):
        return sorted(row["tool"] for row in access["rows"] if "cmd" not in row["tool"])

    assert names(await report(gateway, "access", "--user", "alice@example.com")) == [
        "b_echo",
        "b_fail",
        "b_whoami",
    ]
    assert names(await report(gateway, "access", "--user", "u2")) == ["b_fail", "b_whoami"]
    assert "b_echo" in names(await report(gateway, "access", "--group", "staff"))
    assert "b_echo" not in names(await report(gateway, "access", "--group", "temps"))
    grant, person = csv.DictReader(
        (await run(gateway, "access", "--tool", "b_echo", "--csv")).stdout.splitlines()
    )
    assert grant["who"] == "groups [staff], unless groups [temps]"
    assert grant["restrictions"] == "arguments redact"
    assert person["user"] == "u1"
    assert "has called the gateway" in (await run(gateway, "access", "--user", "nobody")).stderr
    tools = await ask(gateway, operations.TOOLS, BackendRequest(backend="b"))
    assert next(tool for tool in tools.tools if tool.own_name == "crash").allowed_to == []

    explained = await run(gateway, "explain", "--user", "alice@example.com", "--tool", "b_echo", "--offline")
    assert explained.exit_code == 0
    assert "last known" in explained.stdout
    assert "groups [staff]" in explained.stdout
    assert (
        await run(gateway, "explain", "--user", "u1", "--group", "x", "--tool", "b_echo", "--offline")
    ).exit_code

    (row,) = (await report(gateway, "ps", "--user", "u1"))["instances"]
    assert row["pid"] == pid
    assert row["name"] == "alice@example.com"
    assert row["memory"] > 2**20
    bobs_pid = await pid_of(bob, "b_whoami")
    stopped = await run(gateway, "stop", "--backend", "b", "--user", "alice@example.com")
    assert stopped.stdout == "Stopped 1 instance of b for the user u1.\n"
    await eventually(lambda: not psutil.pid_exists(pid))
    assert await pid_of(bob, "b_whoami") == bobs_pid
    assert "did you mean 'b'" in (await run(gateway, "stop", "--backend", "bb")).stderr
    assert (await gateway.audited(method="admin/stop", decision="allow"))[
        "name"
    ] == Operator.of_this_process().name

    await gateway.stop()
    assert await history(gateway, "--user", "u2", "--denied") == [by_group, unknown]
    assert "No gateway answers" in (await run(gateway, "status")).stderr


async def test_status_shows_sick_backends_and_files_that_are_not_in_force(start, backend):
    remote, child = await backend("legacy", "http", prefix="r_"), await backend()
    broken = await backend(quirks={"die_at_start": True}, prefix="x_")
    gateway = await start({"remote": remote, "child": child, "broken": broken})
    client = await gateway.client()
    await pid_of(client)

    async def states(**wanted):
        status = await report(gateway, "status")
        found = {each["name"]: each for each in status["backends"]}
        return found if all(found[name]["state"] == state for name, state in wanted.items()) else None

    found = await eventually(lambda: states(remote="ok", child="ok", broken="failing"))
    assert found["remote"]["server"] == "scripted"
    assert found["remote"]["version"] == "1"
    assert "exited" in found["broken"]["last_error"]
    for _ in range(3):
        await states()
    assert len(child.events("started")) <= 2  # The user has one, and the pool may keep one for the next.

    remote.stop()
    for _ in range(3):
        await client.call("fail", {"error": {"code": -32603, "message": "connect ECONNREFUSED db:5432"}})
    found = await eventually(lambda: states(remote="failing", child="erroring"))
    assert found["remote"]["last_error"]
    assert "ECONNREFUSED" in found["child"]["last_error"]
    assert "ECONNREFUSED" in (await gateway.audited(outcome="backend_error"))["detail"]
    up = {
        each.labels["backend"]: each.value
        for each in await gateway.samples()
        if each.name.endswith("backend_up")
    }
    assert up == {"remote": 0, "child": 1, "broken": 0}
    printed = await run(gateway, "status")
    assert printed.exit_code == 1
    assert "ECONNREFUSED" in printed.stdout

    await remote.start()
    await pid_of(client)
    del gateway.config["backends"]["broken"]
    (gateway.folder / "policies" / "broken.yaml").unlink()
    await eventually(lambda: any(line["method"] == "admin/reload" for line in gateway.audit_lines()))
    await gateway.reloading(gateway.write_config)
    await eventually(lambda: states(remote="ok", child="ok"))
    assert (await run(gateway, "status")).exit_code == 0
    assert "other files" not in (await run(gateway, "check")).stdout
    assert "policies/broken.yaml" in "".join(
        line["detail"] for line in await history(gateway, "--method", "admin/reload")
    )

    # A copy of the files that has been edited, and a change that needs a restart.
    copy = gateway.folder / "copy.yaml"
    copy.write_text(gateway.config_file.read_text() + "# edited\n")
    gateway.config_file, original = copy, gateway.config_file
    assert (await report(gateway, "status"))["replicas"][0]["differing_files"] == ["gateway.yaml"]
    assert "other files in force: gateway.yaml" in (await run(gateway, "check")).stdout
    gateway.config_file = original
    gateway.config["on_audit_failure"] = "continue"
    await gateway.reloading(gateway.write_config, "failed")
    assert (await run(gateway, "status")).exit_code == 1
    assert "has not taken up" in (await run(gateway, "explain", "--tool", "echo", "--offline")).stdout


async def test_what_is_disabled_is_off_everywhere_and_stays_off(start, backend):
    scripted = await backend(prefix="b_")
    policy = {"overrides": {"echo": {"name": "say"}}} | {
        kind: {"*": "allow"} for kind in ("tools", "prompts", "resources")
    }
    gateway = await start({"b": scripted}, {"b": policy})
    client, foreigner = await gateway.client(), await gateway.client("legacy", tenant="other")
    stream = await client.listen()
    running = await client.begin("tools/call", LONG | {"name": "b_sleep"})
    await eventually(lambda: "sleep" in scripted.calls())

    assert "did you mean" in (await run(gateway, "disable", "b_slep")).stderr
    assert (
        await run(gateway, "disable", "b_sleep")
    ).stdout == "Disabled the tool `sleep` of the backend b.\n"
    assert "switched this off" in (await running).failure
    await eventually(lambda: stream.params("notifications/tools/list_changed"))
    assert (await run(gateway, "disable", "b_say", "--tenant", "acme")).exit_code == 0
    assert {"b_sleep", "b_say"}.isdisjoint(await client.names())
    assert "b_say" in await foreigner.names()
    assert (await client.call("b_say")).error["message"] == "Unknown tool: b_say"
    assert (await gateway.audited(tool="b_echo"))["outcome"] == "disabled"
    explained = await run(gateway, "explain", "--tenant", "acme", "--tool", "b_say", "--offline")
    assert explained.exit_code == 1
    assert "switched it off" in explained.stdout

    await client.listen("test://public")
    await run(gateway, "disable", "b")
    assert (await report(gateway, "ps"))["instances"] == []
    assert await client.names("prompts") == []
    assert (await client.rpc("resources/read", {"uri": "test://public"})).error
    assert (await gateway.audited(method="resources/read"))["outcome"] == "disabled"
    assert (await report(gateway, "ps"))["instances"] == []

    # Neither a kill, a lost file nor a new prefix brings anything back.
    gateway.process.send_signal(signal.SIGKILL)
    gateway.process.wait()
    stored = gateway.folder / "data" / "switches.json"
    assert json.loads(stored.read_text())["version"] == 1
    stored.unlink()
    gateway.config["backends"]["b"]["prefix"] = "c_"
    gateway.write_config()
    starts = len(scripted.events("started"))
    await gateway.start()
    assert await client.names() == []
    assert (await client.call("c_whoami")).error
    await gateway.audited(tool="c_whoami", outcome="disabled")
    assert (await report(gateway, "status"))["backends"][0]["state"] == "disabled"
    assert len(scripted.events("started")) == starts

    await run(gateway, "enable", "b")
    assert "c_whoami" in await client.names()
    assert "c_sleep" not in await client.names()
    assert "not disabled" in (await run(gateway, "enable", "c_say")).stderr
    await run(gateway, "enable", "c_sleep")
    assert "c_sleep" in await client.names()
    await gateway.audited(method="admin/enable", detail="enabled the tool `sleep` of the backend b")


async def test_the_api_takes_a_signed_request_once_and_commands_are_audited(start, backend):
    secret = "a secret of the required length, or more"
    gateway = await start(
        {"b": await backend()}, secret=["a newer secret, which is also long enough", secret]
    )
    body = b'{"name":"b"}'

    async def post(authorization, path="/api/disable", data=body):
        async with gateway.http.post(
            gateway.admin + path, data=data, headers={"Authorization": authorization}
        ) as reply:
            return reply.status

    signed = sign(secret, "POST", "/api/disable", body, "olga")
    for forged in (
        "",
        f"Bearer {gateway.token()}",
        signed.replace("olga", "root"),
        signed.replace("time=1", "time=2"),
    ):
        assert await post(forged) == 401
    assert await post(sign("x" * 32, "POST", "/api/disable", body, "olga")) == 401
    assert await post(signed, path="/api/enable") == 401
    assert await post(signed, data=b'{"name":"echo"}') == 401
    assert (await gateway.get(gateway.admin + "/api/status"))[0] == 401
    assert (await report(gateway, "status"))["disabled"] == []
    assert await post(signed) == 200
    assert await post(signed) == 401
    assert (
        await post(sign(secret, "POST", "/api/stop", b'{"usr":"a"}', "olga"), "/api/stop", b'{"usr":"a"}')
        == 400
    )
    await gateway.audited(method="admin/disable", user="operator:olga")
    await gateway.audited(method="api/status", decision="allow")
    await gateway.audited(outcome="signature", detail="The request has been sent before.")

    command = [COMMAND, "audit", "-c", gateway.config_file, "--follow", "--json", "--method", "admin/revoke"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ) as following:
        try:
            minted = await report(gateway, "token", "--tenant", "acme", "--user", "ci", "--group", "bots")
            await run(gateway, "token", "--tenant", "acme", "--user", "kept")
            await run(gateway, "revoke", "--token-id", minted["token_id"])
            followed = json.loads(await asyncio.to_thread(following.stdout.readline))
        finally:
            following.kill()
    assert followed["detail"] == f"revoked: token id {minted['token_id']}"
    listed = (await report(gateway, "token", "--list"))["tokens"]
    assert {each["user"]: each["state"] for each in listed} == {"ci": "revoked", "kept": "valid"}
    assert minted["token"] not in (gateway.folder / "data" / "minted-tokens.json").read_text()

    # With no gateway running, the line waits for the next start. No earlier signature opens that one.
    await gateway.stop()
    await run(gateway, "pin", "--remove")
    await gateway.start()
    assert await post(signed) == 401
    await gateway.audited(method="admin/pin")
    assert sum(line["method"] == "admin/token" for line in gateway.audit_lines()) == 2
    assert minted["token"] not in (gateway.folder / "audit.jsonl").read_text()


async def test_a_mistake_in_the_config_does_not_stop_the_commands_that_steer(start, backend):
    gateway = await start({"b": await backend()})
    client, whole = await gateway.client(), gateway.config_file.read_text()
    await pid_of(client)
    await eventually(lambda: is_on_record(gateway, "alice"))
    mistakes = (
        whole + "limits: {user_rate: often}\n",
        "limits: {user_rate: [\n" + whole,
        json.dumps(gateway.config | {"limts": {}}),
    )
    for broken in mistakes:
        await gateway.reloading(lambda text=broken: gateway.config_file.write_text(text), "failed")
        status = await run(gateway, "status")
        assert status.exit_code == 1
        assert "not in force" in status.stdout
        assert "only a part of the config could be read" in status.stderr
        assert (await run(gateway, "disable", "echo")).exit_code == 0
        assert "echo" not in await client.names()
        assert (await run(gateway, "enable", "echo")).exit_code == 0
        assert (await run(gateway, "audit")).exit_code == 0
    assert (await run(gateway, "revoke", "--tenant", "acme", "--user", "alice")).exit_code == 0

    # With no gateway on that `data_dir`, the mistake may be in that very key.
    await gateway.stop()
    refused = await run(gateway, "revoke", "--tenant", "acme", "--force")
    assert refused.exit_code != 0
    assert "limts" in refused.stderr


async def test_a_read_that_waits_for_lists_does_not_reach_a_backend_disabled_meanwhile(start, backend):
    owner = await backend("modern", "http", {"resources": ["own"]})
    slow = await backend("modern", "http", {"hang_on": ["resources/list"]}, prefix="slow_")
    gateway = await start({"owner": owner, "slow": slow}, server={"list_timeout": "60s"})
    client = await gateway.client()
    # Both policies allow the URI, so only the lists can show whose it is.
    reading = asyncio.create_task(client.rpc("resources/read", {"uri": "test://own"}))
    await eventually(lambda: owner.seen("resources/list") and slow.seen("resources/list"))
    await gateway.reaches("mcp_gateway_open_requests", 1)
    assert (await run(gateway, "disable", "owner")).exit_code == 0
    slow.stop()
    assert (await reading).error["message"] == "Resource not found"
    assert owner.seen("resources/read") == []
    assert (await gateway.audited(method="resources/read"))["outcome"] == "disabled"
