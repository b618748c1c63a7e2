"""Pipes, exits, limits, and that nothing is left behind."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from gateway.base.principal import Principal
from gateway.protocol.errors import Failure
from gateway.sandbox.folders import data_folder
from tests.sandbox.hosting import ALICE, REPOSITORY, family, left, probe, put, stubborn
from tests.support.waiting import eventually


def shell(line, **keys):
    return {"command": "sh", "args": ["-c", line], **keys}


async def test_large_writes_arrive_whole_and_in_order(host):
    instance = await host.start({"command": "cat"})
    pieces = [bytes([number]) * 300_000 for number in range(8)]
    for piece in pieces:
        instance.child.write(piece)
    assert instance.child.unsent() > 0
    await eventually(lambda: len(instance.stdout) == 8 * 300_000)
    assert instance.stdout == b"".join(pieces)
    assert instance.child.unsent() == 0


async def test_exit_is_reported_once_after_the_last_output_though_a_descendant_holds_the_pipes(host):
    instance = await host.start(shell("sleep 600 & head -c 500000 /dev/zero; echo bye >&2; exit 3"))
    await eventually(lambda: instance.statuses)
    assert len(instance.stdout) == 500_000
    assert instance.stderr == b"bye\n"
    instance.child.write(b"too late")
    await asyncio.gather(instance.child.stop(), instance.child.stop())
    assert instance.statuses == [3]


async def test_a_child_that_closes_its_output_is_ended(host):
    instance = await host.start(shell("exec sleep 600 >&-"))
    await eventually(lambda: instance.statuses)
    assert instance.statuses == [128 + signal.SIGTERM]


async def test_a_child_has_default_signals(host):
    instance = await host.start({"command": "grep", "args": ["SigIgn", "/proc/self/status"]})
    ignored = int((await instance.line()).split()[1], 16)
    assert not any(ignored >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGTERM))


async def test_stop_lets_the_child_behind_a_wrapper_finish(host):
    server = "trap 'sleep 0.1; echo saved >{data}/state; exit' TERM; echo up; while :; do sleep 0.05; done"
    instance = await host.start(shell(f'sh -c "{server}"; true'))
    await instance.line()
    await instance.child.stop()
    assert (data_folder(host.settings, "one", ALICE) / "state").read_text() == "saved\n"


@pytest.mark.parametrize("sandbox", [{}, "off"])
async def test_stop_leaves_no_descendant_zombie_folder_or_descriptor(host, sandbox):
    descriptors = psutil.Process().num_fds()
    instance = await host.start(stubborn(sandbox=sandbox))
    home = await instance.attempt("os.environ['HOME']")
    await instance.attempt(f"os.makedirs('{home}/a/b'), os.chmod('{home}/a', 0)")
    processes = family(instance.child.pid)
    assert len(processes) == 5
    await instance.child.stop()
    assert left(processes) == []
    assert not os.path.exists(home)
    assert psutil.Process().num_fds() <= descriptors


async def test_a_crash_takes_the_descendants_with_it(host):
    instance = await host.start(stubborn())
    await instance.attempt("1")
    processes = family(instance.child.pid)
    os.kill(instance.child.pid, signal.SIGKILL)
    await eventually(lambda: not left(processes))
    assert instance.statuses == [128 + signal.SIGKILL]


async def test_orphans_are_reaped_while_the_child_runs(host):
    instance = await host.start(probe())
    await instance.attempt("os.system('true & true &')")
    keeper = family(instance.child.pid)[0]
    await eventually(lambda: len(keeper.children()) == 1)
    assert await instance.attempt("1") == 1


async def test_a_killed_keeper_is_a_dead_child(host):
    instance = await host.start(probe())
    await instance.attempt("1")
    family(instance.child.pid)[0].kill()
    await eventually(lambda: instance.statuses)
    assert instance.statuses == [128 + signal.SIGKILL]


HOLDER = """
import asyncio, pathlib, sys, uvloop
from tests.sandbox.hosting import Host, stubborn
async def main():
    instance = await Host(pathlib.Path(sys.argv[1])).start(stubborn())
    print(instance.child.pid, await instance.attempt("os.environ['HOME']"), flush=True)
    await asyncio.sleep(60)
uvloop.run(main())
"""


async def test_children_do_not_outlive_a_gateway_that_is_killed(host):
    command = [sys.executable, "-c", HOLDER, host.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY) as holder:
        pid, home = holder.stdout.readline().split()
        keeper, *processes = family(int(pid))
        holder.kill()
    await eventually(lambda: not left(processes) and not os.path.exists(home))
    assert len(processes) == 4 and keeper.pid != int(pid)


async def test_a_start_can_be_cancelled_at_any_point(host, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    host.configure({"command": "cat"})
    before = set(psutil.Process().children())
    for delay in (0, 0.001, 0.005, 0.01, 0.02, 0.03, 0.04, 0.06):
        starting = asyncio.create_task(host.start())
        await asyncio.sleep(delay)
        if not starting.cancel():
            await starting.result().child.stop()
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    assert set(psutil.Process().children()) - before == set()
    assert os.listdir(temporary) == []


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ({"command": "no-such-program"}, "is not on PATH; install it, or give its full path"),
        ({"command": "./plain"}, "is not an executable file; correct the path"),
        ({"command": "./windows"}, "#! line"),
        ({"command": "cat", "cwd": "missing"}, "missing"),
        ({"command": "cat", "args": ["a\0b"]}, "null byte"),
    ],
)
async def test_a_start_that_fails_tells_the_operator_why(host, tmp_path, monkeypatch, backend, cause):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    put(host.folder / "plain")
    put(host.folder / "windows", "#!/bin/sh\r\ncat\r\n", 0o755)
    with pytest.raises(Failure) as failure:
        await host.start(backend)
    assert cause in failure.value.detail
    assert failure.value.reason == "backend_down"
    assert "/" not in failure.value.message
    assert os.listdir(temporary) == []


async def test_node_lives_within_tight_limits(host):
    server = REPOSITORY / "tests/node/node_modules/.bin/mcp-server-memory"
    sandbox = {"memory": "96MiB", "processes": 1, "network": False}
    instance = await host.start({"command": str(server), "sandbox": sandbox})
    await instance.greet()
    await asyncio.sleep(0.6)
    assert "entities" in await instance.call("read_graph")


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("len(globals().setdefault('held', b'x' * 100_000_000))", b"sandbox.memory"),
        ("[subprocess.Popen(['sleep', '600']).pid for _ in range(6)]", b"sandbox.processes"),
    ],
)
async def test_an_instance_over_a_limit_is_stopped(host, code, limit):
    instance = await host.start(probe(sandbox={"memory": "64MiB", "processes": 5}))
    assert await instance.attempt("b'x' * 2**30") == "MemoryError"
    instance.child.write(
        b'{"id":1,"method":"tools/call","params":{"arguments":{"code":"%s"}}}\n' % code.encode()
    )
    await eventually(lambda: instance.statuses)
    assert limit in instance.stderr


async def test_data_folders_keep_their_names(host):
    found = {}
    for isolation in ("session", "user", "tenant", "shared"):
        host.configure(probe(isolation=isolation))
        found[isolation] = str(data_folder(host.settings, "one", ALICE).relative_to(host.folder))
    tenant = "data/instances/one-7692c3ad3540bb80/822b33ad87c148a0a20a5ba7cd5ebcaa"
    user = f"{tenant}/2bd806c97f0e00af1a1fc3328fa763a9"
    shared = "data/instances/one-7692c3ad3540bb80/shared"
    assert found == {"session": user, "user": user, "tenant": f"{tenant}/tenant", "shared": shared}


async def test_any_claims_get_folders_of_their_own(host):
    host.configure(probe())
    claims = ["a", "A", "..", "a/b", "tenant", "é", "e\u0301", "\0", "\ud800", "界" * 256, "界" * 255]
    for tenant in claims:
        for user in claims:
            data_folder(host.settings, "one", Principal(tenant=tenant, user=user)).mkdir(parents=True)
    made = {str(path).casefold() for path in host.folder.glob("data/instances/*/*/*")}
    assert len(made) == len(claims) ** 2
