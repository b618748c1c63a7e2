import asyncio
import json
import re
import shutil
import stat
import subprocess

import pytest

from gateway.telemetry.audit import BATCH, MAX_WAITING
from tests.support.gateway import COMMAND, Gateway
from tests.support.waiting import eventually, is_listening

DROPPED = "mcp_gateway_audit_dropped_total"
REQUESTS = "mcp_gateway_requests_total"


def tools_in(file):
    return [json.loads(line)["tool"] for line in file.read_text().splitlines()]


async def test_rotation_by_rename_under_load_keeps_every_line_once(start):
    gateway = await start({})
    client, file = await gateway.client(), gateway.folder / "audit.jsonl"
    names = [f"tool{number}" for number in range(400)]
    for number, name in enumerate(names):
        await client.call(name)
        if number % 100 == 50:
            await eventually(lambda: file.exists() and file.stat().st_size)
            file.rename(f"{file}.{number // 100}")
            if number > 200:
                file.touch(0o600)  # As logrotate's `create` does.
    await gateway.audited(tool=names[-1])
    files = [*sorted(gateway.folder.glob("audit.jsonl.*")), file]
    assert [name for each in files for name in tools_in(each)] == names
    assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}


async def test_rotation_by_copytruncate_leaves_no_hole(start):
    gateway = await start({})
    client, file = await gateway.client(), gateway.folder / "audit.jsonl"
    await client.call("before")
    await gateway.audited(tool="before")
    rotated = shutil.copy(file, gateway.folder / "audit.jsonl.1")
    file.write_bytes(b"")
    await client.call("after")
    await gateway.audited(tool="after")
    assert (tools_in(rotated), tools_in(file)) == (["before"], ["after"])


async def test_a_call_that_ends_during_shutdown_is_written(start, backend):
    slow = await backend()
    gateway = await start({"b": slow}, server={"drain": "100ms"})
    call = asyncio.create_task((await gateway.client()).call("sleep", {"seconds": 60}))
    await eventually(slow.calls)
    assert await gateway.stop() == 0
    await call
    assert [(line["tool"], line["outcome"]) for line in gateway.audit_lines()] == [("sleep", "shutdown")]


async def test_lines_that_cannot_be_written_are_counted_and_writing_resumes(start):
    gateway = await start({})
    client, file = await gateway.client(), gateway.folder / "audit.jsonl"
    file.unlink()
    file.mkdir()
    for count in (1, 2, 3):
        await client.call("lost")
        await gateway.reaches(DROPPED, count)
    assert gateway.log.count("audit lines are being dropped") == 1
    file.rmdir()
    await client.call("kept")
    await eventually(lambda: file.exists() and tools_in(file) == ["kept"])


async def test_a_clients_text_is_bounded_and_stays_on_one_line(start, backend):
    gateway = await start({"b": await backend()}, {"b": {"tools": {"echo": {"audit": ["path"]}}}})
    client = await gateway.client("legacy")
    await client.call('a\n{"forged": 1}\n' + "x" * 100_000)
    await client.rpc("m" * 100_000)
    await client.call("echo", {"path": "p" * 100_000, "password": "unlisted"})
    await gateway.audited(tool="echo")
    forged, invented, echo = gateway.audit_lines()[-3:]
    assert (len(forged["tool"]), len(invented["method"])) == (256, 256)
    assert echo["arguments"] == {"path": '"' + "p" * 1023 + " [cut]"}
    assert client.token not in (gateway.folder / "audit.jsonl").read_text()


@pytest.fixture
async def piped(tmp_path, backend):
    """Its audit log is a pipe that nobody reads yet."""
    gateway = Gateway(tmp_path / "gateway", {"b": await backend()})
    del gateway.config["audit"]
    gateway.write_config()
    with open(gateway.folder / "log.txt", "wb") as log:
        command = [COMMAND, "serve", "-c", gateway.config_file]
        gateway.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
    await eventually(lambda: is_listening(gateway.admin_port), 60)
    yield gateway
    gateway.process.stdout.close()
    await gateway.close()


async def fill(gateway, lines):
    """A batch is the quickest way to many lines: one for each member, and one for itself."""
    client = await gateway.client("legacy", version="2025-03-26")
    batch = json.dumps([{"jsonrpc": "2.0", "method": "notifications/initialized"}] * 63).encode()
    for _ in range(lines // 64):
        assert (await client.send(batch)).status == 202
    assert (await client.call("echo")).value == {}

    async def settled():
        return await gateway.metric(REQUESTS, tool="echo") and await gateway.metric(REQUESTS)

    return await eventually(settled)


async def test_a_blocked_output_stalls_no_call_and_every_line_is_written_or_counted(piped):
    total = await fill(piped, MAX_WAITING + 3 * BATCH)
    dropped = await piped.metric(DROPPED)
    piped.process.terminate()
    lines = (await asyncio.to_thread(piped.process.stdout.read)).splitlines()
    assert dropped > 0 and len(lines) > MAX_WAITING
    assert len(lines) + dropped == total
    assert json.loads(lines[-1])["tenant"] == "acme"


async def test_an_output_that_stays_blocked_lets_the_process_end_and_the_loss_is_logged(piped):
    total = await fill(piped, 3 * BATCH)
    assert await piped.stop() == 0
    missing = total - piped.process.stdout.read().count(b"\n")
    assert missing <= int(re.search(r"up to (\d+) lines were not written", piped.log)[1]) <= missing + BATCH
