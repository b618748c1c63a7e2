"""A child tries each thing that it must not do, and the things next to them that it may."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gateway
from gateway.config.reader import ConfigError
from gateway.config.template import MissingSecret
from gateway.protocol.errors import Failure
from gateway.sandbox import confine
from gateway.sandbox.folders import data_folder
from gateway.sandbox.host_support import confinement_warning
from tests.sandbox.hosting import ALICE, BOB, DENIED, PROBE, family, probe, put

GATEWAY_FILES = (
    "gateway.yaml.bak",
    ".env",
    "audit.jsonl",
    "audit.jsonl.1",
    "data/keys/signing",
    "policies/one.yaml",
    "vault/static",
    "vault/globex/crm",
    "tls/client",
    ".git/config",
    "docker-compose.yml",
)


@pytest.mark.parametrize(
    "way", ["unnamed", "script beside", "folder in args", "parent in sandbox", "each named"]
)
async def test_a_child_cannot_touch_the_gateways_files(host, way):
    site = host.folder
    files = [put(site / name) for name in GATEWAY_FILES] + [site / "gateway.yaml"]
    backend = {
        "unnamed": probe(),
        "script beside": {"command": sys.executable, "args": [put(site / "s.py", PROBE.read_text()).name]},
        "folder in args": probe("."),
        "parent in sandbox": probe(sandbox={"write": [".."], "read": ["/"]}),
        "each named": probe("gateway.yaml", "audit.jsonl", "data", "data/keys", "policies", "vault/static"),
    }[way]
    other = {
        "url": "https://127.0.0.1/mcp",
        "headers": {"A": "${file:vault/static}", "B": "${file:vault/{tenant}/crm}"},
        "tls": {"cert": "tls/cert", "key": "tls/client"},
    }
    child = await host.start(backend, others={"crm": other}, audit="audit.jsonl")
    for file in files:
        assert await child.read(file) == DENIED, file
        assert await child.write(file) == DENIED, file
        assert await child.attempt(f"os.unlink('{file}')") == DENIED, file
        assert await child.attempt(f"os.link('{file}', os.environ['HOME'] + '/x')") in (DENIED, "EXDEV")
    assert await child.write(site / "policies/new.yaml") == DENIED
    assert await child.attempt(f"os.rename('{site}/policies', '{site}/old')") == DENIED


async def test_the_rest_of_a_folder_that_holds_the_config_stays_usable(host, caplog):
    notes = put(host.folder / "notes/a.txt")
    child = await host.start(probe(host.folder))
    assert await child.read(notes) == "marker"
    assert await child.write(notes.with_name("b.txt")) == "written"
    assert "only in its subfolders" in caplog.text


async def test_links_to_the_gateways_files_cannot_be_replaced_or_followed(host, tmp_path):
    shared = tmp_path / "shared"
    policy = put(shared / "rules/one.yaml")
    (host.folder / "rules").mkdir(parents=True)
    (host.folder / "rules/one.yaml").symlink_to(policy)
    (shared / "current").symlink_to(host.folder / "rules")
    child = await host.start(probe(shared), policies=str(shared / "current"))
    assert await child.write(policy) == DENIED
    assert await child.attempt(f"os.unlink('{shared}/current')") == DENIED


async def test_a_child_cannot_reach_the_gateways_process_or_another_instance(host):
    alice = await host.start(probe("{data}", env={"TOKEN": "{user}"}))
    bob = await host.start(caller=BOB)
    keeper = family(bob.child.pid)[0].pid
    for pid in (os.getpid(), alice.child.pid, keeper):
        for entry in ("environ", "mem", "maps", "fd/0", "cwd/x", f"task/{pid}/environ"):
            assert await bob.read(f"/proc/{pid}/{entry}") == DENIED, entry
        assert await bob.attempt(f"__import__('resource').prlimit({pid}, 7)") == DENIED
        assert await bob.attempt(f"os.kill({pid}, signal.SIGCONT)") == "EPERM"
    assert "TOKEN=bob" in await bob.read("/proc/self/environ")
    for folder in await alice.attempt("[os.environ['HOME'], os.environ['TMPDIR'], sys.argv[1]]"):
        assert await alice.write(f"{folder}/mine") == "written"
        assert await bob.read(f"{folder}/mine") == DENIED
        assert await bob.write(f"{folder}/his") == DENIED
        assert await bob.attempt(f"os.listdir('{folder}')") == DENIED


async def test_a_child_gets_the_temporary_folder_without_the_homes_in_it(host, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    earlier = await host.start(probe())
    alice = await host.start(probe(temporary))
    bob = await host.start(caller=BOB)
    for other in (earlier, alice):
        assert await bob.read(put(Path(await other.attempt("os.environ['HOME']"), "mine"))) == DENIED


async def test_a_child_cannot_change_the_gateways_code_or_read_the_hosts_secrets(host):
    package = Path(gateway.__file__).parent
    child = await host.start(probe(package.parent))
    for file in (package / "__init__.py", Path(sys.prefix, "pyvenv.cfg"), "/proc/sys/kernel/hostname"):
        assert await child.attempt(f"os.open('{file}', os.O_WRONLY)") in (DENIED, "EROFS")
    assert await child.attempt("os.open('/etc/shadow', os.O_RDONLY)") == DENIED
    assert await child.attempt(f"os.listdir('{Path.home()}')") == DENIED


async def test_the_environment_is_built_from_nothing(host, monkeypatch):
    monkeypatch.setenv("GATEWAY_SECRET", "marker")
    monkeypatch.setenv("HTTPS_PROXY", "http://name:marker@127.0.0.1:1")
    child = await host.start(probe(env={"odd-name": "{tenant} é"}))
    env = dict(entry.split("=", 1) for entry in (await child.read("/proc/self/environ")).split("\0")[:-1])
    assert env.pop("odd-name") == "acme é"
    assert env["PATH"] == os.environ["PATH"]
    rest = {name for name in env if not name.startswith("LC_")} - {"LANG", "TZ", "USER", "LOGNAME"}
    assert rest - {"PYTHONUSERBASE"} == {"PATH", "HOME", "TMPDIR"}
    assert await child.attempt("sorted(os.listdir('/proc/self/fd'))") == ["0", "1", "2", "3"]


async def test_folders_in_args_are_writable_and_files_readable(host, tmp_path):
    folder, flagged, file, unnamed = (put(tmp_path / name / "f") for name in "abcd")
    child = await host.start(probe(folder.parent, f"--root={flagged.parent}", file, "/", "x" * 5000))
    assert [await child.write(path) for path in (folder, flagged, file)] == ["written", "written", DENIED]
    assert [await child.read(path) for path in (file, unnamed)] == ["marker", DENIED]


async def test_a_folder_in_args_may_be_named_from_the_real_home(host, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    named, other = (put(tmp_path / "home" / name / "f") for name in ("Desktop", "Mail"))
    child = await host.start(probe("~/Desktop", "~/notes/{user}", ""))
    assert await child.attempt("sys.argv[1:]") == [str(named.parent), f"{tmp_path}/home/notes/alice", ""]
    assert [await child.write(path) for path in (named, tmp_path / "home/notes/alice/f")] == ["written"] * 2
    assert await child.read(other) == DENIED


async def test_a_templated_folder_is_made_and_is_its_tenants_alone(host):
    put(host.folder / "files/globex/plan")
    script = put(host.folder / "server.py", PROBE.read_text())
    args = [str(script), "files/{tenant}", "{data}/db/main.sqlite", "org/{user}"]
    child = await host.start({"command": sys.executable, "args": args})
    assert await child.write("files/acme/new") == "written"
    assert await child.attempt("Path(sys.argv[2]).write_text('x')") == 1
    assert await child.read("files/globex/plan") == DENIED
    assert not (host.folder / "org").exists()


async def test_a_claim_or_a_callers_secret_never_names_a_folder(host, tmp_path):
    files = [put(host.folder / "alice/f"), put(tmp_path / "elsewhere/f")]
    put(host.folder / "vault/alice", str(files[1].parent))
    put(host.folder / "keys/alice", str(files[1]))
    env = {"KEY": "${file:keys/{user}}"}
    child = await host.start(probe("{user}", "--as={user}", "${file:vault/{user}}", env=env))
    assert [await child.read(file) for file in files] == [DENIED, DENIED]
    with pytest.raises(MissingSecret):
        await host.start(caller=BOB)


async def test_a_link_that_one_child_plants_gives_the_next_nothing(host, tmp_path):
    private = put(tmp_path / "private/f")
    (work := tmp_path / "work").mkdir()
    first = await host.start(probe("{data}/sub", work, work / "input"))
    plant = f"[os.rmdir(sys.argv[1])] + [os.symlink('{private.parent}', sys.argv[n]) for n in (1, 3)]"
    assert await first.attempt(plant) == [None] * 3
    put(work / ".venv/pyvenv.cfg", f"home = {private.parent}/bin")
    put(work / ".venv/bin/python", "", 0o755)
    put(work / ".venv/lib/python3.11/site-packages/x.pth", str(private.parent))
    (work / "node_modules").symlink_to(private.parent)
    await first.child.stop()
    assert await (await host.start()).read(private) == DENIED


async def test_a_script_that_one_tenant_writes_opens_no_other_tenants_code(host):
    other = put(host.folder / "files/globex/bin/tool", mode=0o755)
    put(host.folder / "files/acme/job", f"#!{other}", 0o755)
    child = await host.start(probe("files/{tenant}", "files/{tenant}/job"))
    assert await child.read(other) == DENIED


async def test_scratch_data_is_empty_and_goes_while_real_data_lasts(host):
    real = await host.start(probe("{data}"))
    assert await real.attempt("Path(sys.argv[1], 'kept').write_text('x')") == 1
    await real.child.stop()
    scratch = await host.start(scratch=True)
    folder, content = await scratch.attempt("[sys.argv[1], os.listdir(sys.argv[1])]")
    kept = data_folder(host.settings, "one", ALICE) / "kept"
    assert content == []
    assert await scratch.read(kept) == DENIED
    await scratch.child.stop()
    assert kept.exists() and not os.path.exists(folder)


async def test_sandbox_read_and_write(host, tmp_path):
    readable = put(tmp_path / "reference/f")
    dotted = put(host.folder / ".cloud/f")
    sandbox = {"read": [str(readable.parent), ".cloud"], "write": ["out/{user}"]}
    child = await host.start(probe(sandbox=sandbox))
    assert [await child.read(readable), await child.read(dotted)] == ["marker", "marker"]
    assert await child.write(readable) == DENIED
    assert await child.write(host.folder / "out/alice/f") == "written"


async def test_sandbox_off_opts_out(host):
    child = await host.start(probe(sandbox="off"))
    assert "backends" in await child.read(host.folder / "gateway.yaml")
    assert confinement_warning(host.settings) is None


async def test_a_child_has_the_hosts_resolver_settings_and_authorities(host):
    child = await host.start(probe())
    assert await child.read("/etc/resolv.conf") == Path("/etc/resolv.conf").read_text()
    count = "__import__('ssl').create_default_context().cert_store_stats()"
    outside = subprocess.check_output([sys.executable, "-c", f"print({count})"], env={}, text=True)
    assert str(await child.attempt(count)) == outside.strip()


@pytest.mark.parametrize("version", [1, 3, 4, 6, 9])
async def test_older_kernels_still_keep_the_config(host, monkeypatch, version):
    version = min(version, confine.landlock_version())
    monkeypatch.setattr(confine, "landlock_version", lambda: version)
    child = await host.start(probe(sandbox={"network": [443]}))
    assert await child.read(host.folder / "gateway.yaml") == DENIED
    assert await child.attempt(f"os.kill({os.getpid()}, 0)") == "EPERM"


async def test_without_landlock_no_child_starts_unless_the_config_opts_out(host, monkeypatch):
    monkeypatch.setattr(confine, "landlock_version", lambda: 0)
    with pytest.raises(Failure) as failure:
        await host.start(probe())
    assert "no Landlock" in failure.value.detail
    assert "sandbox: off" in failure.value.detail
    assert "backend one will not be started" in confinement_warning(host.settings)
    assert await (await host.start(probe(sandbox="off"))).attempt("1") == 1
    host.configure({"url": "http://127.0.0.1:1/mcp"})
    assert confinement_warning(host.settings) is None


@pytest.mark.parametrize(
    ("sandbox", "message"),
    [({"network": [70000]}, "1 to 65535"), ({"memory": 512}, "give a unit"), ({"write": [""]}, "empty path")],
)
async def test_a_mistaken_sandbox_is_a_load_error(host, sandbox, message):
    with pytest.raises(ConfigError, match=message):
        host.configure(probe(sandbox=sandbox))
