"""What Landlock alone leaves open or cannot say: metadata, listings, command lines, and reports."""

import os
import stat
import sys

from gateway.base.principal import Principal
from gateway.sandbox.denials import DENIALS, MAX_PER_BACKEND, Denial
from gateway.sandbox.folders import data_folder
from tests.sandbox.hosting import ALICE, BOB, DENIED, PROBE, probe, put, refused

CHANGES = (
    "os.chmod(path, 0o666)",
    "os.chown(path, -1, os.getgid())",
    "os.utime(path, (1, 2))",
    "os.utime(path)",
    "os.fchmod(os.open(path, os.O_RDONLY), 0o666)",
    "os.fchown(os.open(path, os.O_RDONLY), -1, -1)",
    "os.utime(os.open(path, os.O_RDONLY), (1, 2))",
    "os.chmod(os.path.basename(path), 0o666, dir_fd=os.open(os.path.dirname(path), os.O_PATH))",
    "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o666)",
    "os.symlink(path, link := os.environ['HOME'] + '/' + os.urandom(8).hex()); os.chmod(link, 0o666)",
    "os.truncate(path, 0)",
    "os.open(path, os.O_WRONLY | os.O_TRUNC)",
    "os.utime(path, (1, 2), follow_symlinks=False)",
)


async def test_metadata_changes_only_where_the_child_may_write(host, tmp_path, any_kernel):
    audit, readable = put(host.folder / "audit.jsonl", mode=0o600), put(tmp_path / "readable/f")
    child = await host.start(probe("{data}", readable), audit="audit.jsonl")
    others = put(data_folder(host.settings, "one", BOB) / "f")
    for file in (audit, others, readable):
        before = file.stat()
        for change in (*CHANGES, "os.open(path, os.O_RDONLY | os.O_TRUNC)"):
            assert await child.run(f"path = '{file}'; {change}") == DENIED, change
        assert await child.attempt(f"os.setxattr('{file}', 'user.a', b'b')") == "ENOTSUP"
        assert file.stat().st_ctime_ns == before.st_ctime_ns
    set_flags = f"__import__('fcntl').ioctl(os.open('{readable}', os.O_RDONLY), 0x40086602, bytes(8))"
    assert await child.attempt(set_flags) == "ENOTSUP"
    lease = f"__import__('fcntl').fcntl(os.open('{readable}', os.O_RDONLY), 1024, 0)"
    assert await child.attempt(lease) == DENIED
    assert await child.attempt("os.chmod('/dev/null', 0o666)") == DENIED

    own = put(data_folder(host.settings, "one", ALICE) / "f")
    for change in CHANGES:
        assert await child.run(f"path = '{own}'; {change}") is None, change
    assert stat.S_IMODE(own.stat().st_mode) == 0o666
    assert own.stat().st_mtime == 2
    own.with_name("link").symlink_to(readable)
    assert await child.attempt(f"os.utime('{own.parent}/link', (3, 4), follow_symlinks=False)") is None
    assert own.with_name("link").lstat().st_mtime == 4
    assert readable.stat().st_mtime != 4
    assert await child.attempt(f"__import__('shutil').copy2('{readable}', '{own}')") == str(own)


async def test_a_thread_that_swaps_a_link_cannot_redirect_a_change(host, tmp_path):
    victim = put(tmp_path / "victim", mode=0o600)
    child = await host.start(probe())
    outcomes = await child.run(f"""
        import ctypes, threading
        os.chdir(os.environ['HOME'])
        Path('own').touch()
        os.symlink('own', 'link')
        result = []

        def swap():
            while len(result) < 500:
                for target in ('{victim}', 'own'):
                    os.symlink(target, 'next')
                    os.rename('next', 'link')

        swapper = threading.Thread(target=swap)
        swapper.start()
        while len(result) < 500:
            result.append(ctypes.CDLL(None).chmod(b'link', 0o666))
        swapper.join()
    """)
    assert len(outcomes) == 500
    assert stat.S_IMODE(victim.stat().st_mode) == 0o600


async def test_files_move_between_a_childs_own_folders_and_no_others(host, tmp_path, any_kernel):
    readable = put(tmp_path / "readable/f")
    child = await host.start(probe("{data}", sandbox={"read": [str(readable.parent)]}))
    moved = await child.run("""
        os.chdir(sys.argv[1])
        os.makedirs('a/inner'), os.mkdir('b'), Path('a/inner/f').write_text('x')
        os.rename('a/inner/', 'b/inner'), os.link('b/inner/f', 'a/g')
        os.link('a/g', 'b/inner/i', src_dir_fd=os.open('.', 0), follow_symlinks=True)
        result = [os.listdir('a'), sorted(os.listdir('b/inner'))]
    """)
    assert moved == [["g"], ["f", "i"]]
    for code in (
        f"os.rename('{readable}', 'h')",
        f"os.link('{readable}', 'h')",
        f"os.rename('a/g', '{readable}')",
        "os.rename(sys.argv[1], 'a/whole')",
        f"os.symlink('{readable}', 's'); os.link('s', 'h', src_dir_fd=os.open('.', 0), follow_symlinks=True)",
    ):
        assert await child.run(code) in (DENIED, "EXDEV", "EINVAL"), code


async def test_a_script_beside_the_config_lists_its_folder_but_nothing_hidden_below(host, any_kernel):
    script = put(host.folder / "server.py", "import sibling\n" + PROBE.read_text())
    put(host.folder / "sibling.py", "")
    put(host.folder / "files/globex/merger-plan")
    host.configure({"command": sys.executable, "args": [str(script), "{data}", "files/{tenant}"]})
    put(data_folder(host.settings, "one", BOB) / "merger-plan")
    child = await host.start()
    assert "sibling.py" in await child.attempt("os.listdir()")
    assert "merger-plan" not in await child.attempt("str(list(os.walk('.')))")
    for folder in (data_folder(host.settings, "one", BOB), "data", "files/globex"):
        assert await child.attempt(f"os.listdir('{folder}')") == DENIED
        assert await child.attempt(f"os.open('{folder}', 0, dir_fd=os.open('.', os.O_DIRECTORY))") == DENIED


async def test_a_secret_in_args_cannot_be_read_by_another_child(host):
    with_secret = probe("postgresql://app:x8Kq2Zp0aB7mN4vC@db.invalid/crm")
    holder = await host.start(with_secret)
    child = await host.start(probe(sandbox={"read": ["/"]}), others={"db": with_secret})
    pid = holder.child.pid
    for path in (f"{pid}", f"{pid}/task/{pid}", f"self/../{pid}", f"self/root/proc/{pid}", f"{os.getpid()}"):
        assert await child.read(f"/proc/{path}/cmdline") == DENIED, path
    assert await child.attempt(f"os.open('{pid}/cmdline', 0, dir_fd=os.open('/proc', 0))") == DENIED
    held = f"f'/proc/self/fd/{{os.open(\"{host.folder}/gateway.yaml\", os.O_PATH)}}'"
    assert await child.attempt(f"os.open({held}, os.O_RDONLY)") == DENIED
    assert await child.attempt(f"os.open({held}, os.O_NOFOLLOW)") == "ELOOP"
    assert "probe.py" in await child.read("/proc/self/cmdline")
    assert "MemTotal" in await child.read("/proc/meminfo")
    descendant = f"subprocess.check_output(['cat', '/proc/self/cmdline', '/proc/{child.child.pid}/cmdline'])"
    assert "probe.py" in await child.attempt(descendant)


async def test_each_callers_own_secret_in_args_is_hidden_from_the_others(host):
    for user in ("alice", "carol"):
        put(host.folder / "vault" / user)
    alice = await host.start(probe("${file:vault/{user}}"))
    carol = await host.start(caller=Principal(tenant="acme", user="carol"))
    assert await carol.read(f"/proc/{alice.child.pid}/cmdline") == DENIED


async def test_refused_files_are_reported_with_settings_that_allow_them(host, tmp_path):
    database, document = put(tmp_path / "db/main.sqlite", ""), put(tmp_path / "docs/a b.txt")
    write = f"__import__('sqlite3').connect('{database}').execute('create table t (c)').close()"
    child = await host.start(probe(database))
    assert await child.attempt(write) == "OperationalError"
    assert await child.attempt(f"os.mkdir('{tmp_path}/output')") == DENIED
    await child.run(
        f"try: open('{document}')\nexcept OSError as error: print(error, file=sys.stderr, flush=True)"
    )
    await refused(3)
    # None of these is worth a line, or is the sandbox's doing.
    for code in ("open('/dev/tty', 'w')", f"os.mkdir('{tmp_path}/db')", f"open('{tmp_path}/no/f', 'w')"):
        await child.attempt(code)
    assert await child.write(host.folder / "gateway.yaml") == DENIED
    *fixable, final = await refused(4)
    assert "no setting allows it" in final.advice
    needed = [(record.key, record.value) for record in fixable]
    assert needed == [
        ("write", str(database.parent)),
        ("write", f"{tmp_path}/output"),
        ("read", str(document)),
    ]
    sandbox = {key: [value for each, value in needed if each == key] for key in ("read", "write")}
    allowed = await host.start(probe(database, sandbox=sandbox))
    assert await allowed.attempt(write) is None
    assert await allowed.read(document) == "marker"


async def test_reports_are_bounded_and_stay_on_one_line(host, caplog):
    for number in range(MAX_PER_BACKEND * 2):
        DENIALS.add("one", Denial.final("write", f"/{number}\nforged", "That is a test"))
    assert len(DENIALS.all()) == MAX_PER_BACKEND
    assert len(caplog.text.splitlines()) == MAX_PER_BACKEND + 1
