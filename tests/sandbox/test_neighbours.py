"""What one child can do to other processes of the same user, and learn from them."""

import ctypes
import os
import signal

import psutil
from prometheus_client import REGISTRY

from gateway.sandbox.supervisor.streams import Streams
from gateway.sandbox.syscalls import NUMBERS
from tests.sandbox.hosting import BOB, DENIED, family, left, probe, refused, stubborn
from tests.support.waiting import eventually

LIBC = "__import__('ctypes').CDLL(None)"


async def test_a_child_steers_and_signals_only_its_own_processes(host, any_kernel):
    alice = await host.start(probe())
    bob = await host.start(caller=BOB)
    other, niceness = alice.child.pid, os.getpriority(os.PRIO_PROCESS, 0)
    for code in (
        f"os.setpriority(os.PRIO_PROCESS, {other}, 19)",
        f"os.setpriority(os.PRIO_PGRP, {other}, 19)",
        f"os.sched_setaffinity({other}, os.sched_getaffinity(0))",
        f"os.sched_setscheduler({other}, os.SCHED_IDLE, os.sched_param(0))",
        f"os.kill({other}, signal.SIGTERM)",
        f"os.kill({os.getpid()}, 0)",
        "os.kill(os.getppid(), signal.SIGCONT)",
    ):
        assert await bob.attempt(code) == "EPERM", code
    assert await bob.attempt(f"os.killpg({other}, signal.SIGTERM)") in ("EPERM", "ESRCH")
    assert await bob.attempt(f"{LIBC}.syscall({NUMBERS['ioprio_set']}, 1, {other}, 3 << 13)") == -1
    assert await bob.attempt(f"{LIBC}.tgkill({other}, {other}, signal.SIGTERM)") == -1
    await bob.run(f"""
        import fcntl
        reading, writing = os.pipe()
        fcntl.fcntl(reading, fcntl.F_SETOWN, {other})
        fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
        os.write(writing, b'x')
    """)
    assert await alice.attempt("os.nice(0)") == niceness

    own = await bob.run("""
        first, second = (subprocess.Popen(['sleep', '600'], start_new_session=True) for _ in range(2))
        os.setpriority(os.PRIO_PROCESS, first.pid, 19)
        os.sched_setaffinity(os.getpid(), os.sched_getaffinity(0))
        result = [os.getpriority(os.PRIO_PROCESS, first.pid)]
        first.terminate()
        os.killpg(second.pid, signal.SIGKILL)
        result += [first.wait(), second.wait()]
    """)
    assert own == [19, -signal.SIGTERM, -signal.SIGKILL]
    assert await bob.attempt("os.nice(19)") == 19


async def test_a_server_that_watches_its_parent_finds_it_alive(host, any_kernel):
    child = await host.start(probe())
    assert await child.attempt("os.kill(os.getppid(), 0) or 'alive'") == "alive"


async def test_system_v_memory_is_only_for_a_child_that_may_write_dev_shm(host):
    libc, remove = ctypes.CDLL(None), 0
    segment = libc.shmget(0, 4096, 0o600)
    try:
        attach = f"{LIBC}.shmat({segment}, None, 0) != -1"
        child = await host.start(probe())
        assert await child.attempt(attach) is False
        assert await child.attempt(f"{LIBC}.shmctl({segment}, {remove}, None)") == -1
        (record,) = await refused()
        granted = await host.start(probe(sandbox={record.key: [record.value]}))
        assert await granted.attempt(attach) is True
    finally:
        libc.shmctl(segment, remove, None)


async def test_inotify_tells_only_of_folders_that_the_child_may_read(host):
    descriptors = psutil.Process().num_fds()
    alice = await host.start(probe("{data}"))
    bob = await host.start(caller=BOB)
    hers = await alice.attempt("sys.argv[1]")
    watched = await bob.run(f"""
        libc = {LIBC}
        for _ in range(40):
            os.close(libc.inotify_init())
        sys.kept, unused = libc.inotify_init1(os.O_NONBLOCK), libc.inotify_init()
        os.symlink({hers!r}, link := os.environ['HOME'] + '/link')
        created, paths = 0x100, ({hers!r}, link, sys.argv[1])
        result = [libc.inotify_add_watch(sys.kept, path.encode(), created) for path in paths]
    """)
    assert watched == [1, 1, 2]
    assert await alice.write(f"{hers}/merger-plan") == "written"
    assert await bob.read(f"{hers}/merger-plan") == DENIED
    events = await bob.attempt("Path(sys.argv[1], 'his-own').touch() or os.read(sys.kept, 999)")
    assert "his-own" in events
    assert "merger-plan" not in events
    await alice.child.stop()
    await bob.child.stop()
    assert psutil.Process().num_fds() <= descriptors


async def test_a_child_whose_supervisor_fails_is_ended(host, monkeypatch, caplog):
    def failures():
        return REGISTRY.get_sample_value("mcp_gateway_task_failures_total", {"task": "supervisor"})

    child = await host.start(stubborn())
    assert await child.attempt("1") == 1
    processes, before = family(child.child.pid), failures()
    monkeypatch.setattr(Streams, "create", lambda *_: 1 / 0)
    child.child.write(b'{"id":1,"method":"tools/call","params":{"arguments":{"code":"socket.socket()"}}}\n')
    await eventually(lambda: child.statuses and not left(processes))
    assert child.statuses == [128 + signal.SIGKILL]
    assert "supervisor has failed, so the child is ended" in caplog.text
    assert failures() == before + 1
