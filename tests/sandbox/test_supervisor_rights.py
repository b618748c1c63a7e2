"""The supervisor and the workers have the gateway's rights, and must lend a child none of them."""

import os
import stat
import subprocess
import sys

import pytest

from gateway.sandbox.supervisor import cpu_budget
from gateway.workers.process import WorkerProcess
from tests.sandbox.hosting import BOB, DENIED, probe, put


async def test_a_refusal_does_not_name_a_file_that_another_process_has_open(host, tmp_path):
    alice = await host.start(probe("{data}"))
    bob = await host.start(caller=BOB)
    number = await alice.attempt("os.open(sys.argv[1] + '/merger-plan', os.O_CREAT)")
    with put(tmp_path / "gateways-own").open() as ours:
        paths = (f"/proc/{alice.child.pid}/fd/{number}", f"/proc/{os.getpid()}/fd/{ours.fileno()}")
        for path in paths:
            assert await bob.attempt(f"os.chmod('{path}', 0o600)") == DENIED
            assert await bob.attempt(f"socket.socket(socket.AF_UNIX).connect('{path}')") == DENIED
            assert await bob.write(path) == DENIED
    assert bob.child.denials.take_recent() == []


async def test_a_link_of_another_process_is_not_followed_even_to_the_childs_own_file(host):
    """In another mount namespace, the same path would be another file."""
    alice = await host.start(probe())
    bob = await host.start(caller=BOB)
    own = await bob.attempt("os.environ['HOME']")
    assert await bob.attempt(f"os.chmod('/proc/{alice.child.pid}/root{own}', 0o700)") == DENIED
    assert await bob.attempt(f"os.chmod('/proc/self/root{own}', 0o700)") is None


async def test_dev_fd_and_dev_stderr_are_the_childs_own(host):
    child = await host.start(probe())
    own = await child.run("""
        result = os.environ['HOME'] + '/f'
        os.chmod(f'/dev/fd/{os.open(result, os.O_CREAT)}', 0o640)
    """)
    assert own.endswith("/f")
    assert stat.S_IMODE(os.stat(own).st_mode) == 0o640
    assert await child.attempt("subprocess.call('echo note >/dev/stderr', shell=True)") == 0
    assert child.child.denials.take_recent() == []


async def test_paths_are_followed_as_the_kernel_follows_them(host):
    child = await host.start(probe())
    await child.run("""
        os.chdir(os.environ['HOME'])
        os.makedirs('a/b'), Path('a/f').touch()
        os.symlink('a/b', 'link'), os.symlink('loop', 'loop'), os.symlink('missing', 'dangling')
    """)
    for path, error in {
        "link/../f": None,
        "./link//": None,
        "a/f/": "ENOTDIR",
        "a/f/x": "ENOTDIR",
        "loop": "ELOOP",
        "dangling": "ENOENT",
    }.items():
        assert await child.attempt(f"os.chmod('{path}', 0o700)") == error, path


def test_busy_children_share_one_budget_and_a_quiet_one_does_not_wait(monkeypatch):
    monkeypatch.setattr(cpu_budget.time, "monotonic", lambda: 0)
    shared = cpu_budget.Bucket(rate=0.25, size=2)
    pauses = [cpu_budget.CpuBudget(shared).charge(cpu_budget.ALLOWANCE_SECONDS + 1) for _ in range(5)]
    assert pauses == pytest.approx([0, 0, 4, 8, 12])
    assert cpu_budget.CpuBudget(shared).charge(0.01) == 0


@pytest.mark.parametrize("others", [{}, {"db": probe("postgresql://app:x8Kq2Zp0aB7mN4vC@db.invalid/crm")}])
async def test_a_worker_is_as_closed_as_the_gateway(host, others):
    """Beside a secret in `args`, it is the supervisor that opens the files of /proc."""
    worker = WorkerProcess()
    try:
        child = await host.start(probe(), others=others)
        pid = worker._process.pid
        for entry in ("environ", "mem", "maps", "fd/0", f"task/{pid}/mem"):
            assert await child.read(f"/proc/{pid}/{entry}") == DENIED, entry
        assert await child.write(f"/proc/{pid}/oom_score_adj") == DENIED
        assert await child.attempt(f"__import__('resource').prlimit({pid}, 7)") == DENIED
    finally:
        await worker.stop()


async def test_a_child_cannot_leave_a_module_where_a_worker_would_import_it(host, tmp_path, monkeypatch):
    installed, checkout = tmp_path / "code/installed", tmp_path / "code/checkout"
    existing = [put(installed / "space/a.py"), put(checkout / "b.py"), put(checkout / "c/__init__.py")]
    put(installed / "a.dist-info/METADATA")
    notes = put(checkout / "notes/today")
    monkeypatch.setattr(sys, "path", [*sys.path, str(installed), str(checkout)])
    child = await host.start(probe(tmp_path / "code"))
    for file in (*existing, installed / "new.py", checkout / "new.py"):
        assert await child.write(file) == DENIED, file
    assert await child.write(notes) == "written"


def test_the_gateway_imports_nothing_from_its_working_folder(tmp_path):
    put(tmp_path / "click.py", "raise SystemExit('imported from the working folder')")
    command = [sys.executable, "-m", "gateway", "--help"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
