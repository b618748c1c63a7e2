"""The same promises, through the real process."""

import asyncio
import errno
import functools
import sys

from redis import Redis

from gateway.cli import dev
from gateway.sandbox import confine
from tests.sandbox.hosting import DENIED, PROBE, family, left, probe, put, stubborn
from tests.support.redis import PASSWORD, QUOTED
from tests.support.waiting import eventually


async def attempt(client, code):
    return (await client.call("one_attempt", {"code": code})).value


async def test_a_child_tries_each_forbidden_read(start):
    gateway = await start({"one": probe("{data}", env={"TOKEN": "{user}"})}, env={"GATEWAY_MARKER": "marker"})
    alice, bob = await gateway.client(), await gateway.client("legacy", "bob", tenant="globex")
    places = "os.environ['HOME'], os.environ['TMPDIR'], sys.argv[1]"
    files = await attempt(alice, f"[Path(p, 'mine') for p in ({places}) if Path(p, 'mine').write_text('x')]")
    pids = gateway.process.pid, await attempt(alice, "os.getpid()")
    own = [path for path in gateway.folder.rglob("*") if path.is_file() and "-journal" not in path.name]
    assert {"gateway.yaml", "audit.jsonl", "one.yaml"} < {path.name for path in own}
    for path in (*files, *own, *(f"/proc/{pid}/environ" for pid in pids), f"/proc/{pids[0]}/fd/1"):
        assert await attempt(bob, f"open('{path}').read()") == DENIED, path
    for name in ("one.yaml", "new.yaml"):
        assert await attempt(bob, f"open('{gateway.folder}/policies/{name}', 'a')") == DENIED
    assert await attempt(bob, "[os.environ.get(name) for name in ('GATEWAY_MARKER', 'TOKEN')]") == [
        None,
        "bob",
    ]


async def test_an_idle_instance_leaves_no_descendant_and_no_zombie(start):
    gateway = await start({"one": stubborn(idle="1s")})
    processes = family(await attempt(await gateway.client(), "os.getpid()"))
    assert len(processes) == 5
    await eventually(lambda: not left(processes) and not gateway.descendants())


async def test_a_stopped_gateway_leaves_no_descendant_and_no_zombie(start):
    gateway = await start({"one": stubborn()})
    clients = [await gateway.client(user=user) for user in ("alice", "bob")]
    await asyncio.gather(*(attempt(client, "1") for client in clients))
    processes = gateway.descendants()
    assert len(processes) >= 10
    await gateway.stop()
    assert left(processes) == []


async def test_a_child_can_save_its_work_when_the_gateway_is_killed(start, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    line = f"trap '' TERM; {sys.executable} {PROBE}; mkdir $0/new; echo kept >$0/new/state"
    gateway = await start({"one": {"command": "sh", "args": ["-c", line, str(saved)]}})
    processes = family(await attempt(await gateway.client(), "os.getpid()"))
    gateway.process.kill()
    await eventually(lambda: not left(processes[1:]))
    assert (saved / "new/state").read_text() == "kept\n"


async def test_the_bundled_backend_runs_confined(start):
    sample = {"command": sys.executable, "args": ["-m", "gateway.sample"]}
    assert await (await (await start({"sample": sample})).client()).names()


async def test_a_child_cannot_go_round_policy_by_way_of_loopback(start, backend):
    crm = await backend("modern", "http")
    gateway = await start({"one": probe(), "open": probe(sandbox={"network": True}), "crm": crm})
    client = await gateway.client()
    for tool in ("one_attempt", "open_attempt"):
        for port in (gateway.port, gateway.admin_port, crm.port):
            code = f"socket.create_connection(('127.0.0.1', {port}))"
            assert (await client.call(tool, {"code": code})).value == DENIED
    await eventually(lambda: "That is the `url` of backends.crm" in gateway.log)


async def test_a_call_that_the_sandbox_fails_says_so(start, tmp_path):
    database, document = put(tmp_path / "db/main.sqlite", ""), put(tmp_path / "docs/report.txt")
    secret = "x8Kq2Zp0aB7mN4vC9dL1"
    own, shared = probe(database, env={"API_TOKEN": secret}), probe(database, isolation="shared")
    gateway = await start({"own": own, "shared": shared})
    client = await gateway.client()

    async def texts(backend, code):
        answer = await client.call(f"{backend}_attempt", {"code": code, "or_fail": True})
        return [block["text"] for block in answer.result["content"]]

    write = f"__import__('sqlite3').connect('{database}').execute('create table t (c)')"
    assert await texts("own", write) == [
        "attempt to write a readonly database",
        f'[Notice from the gateway: this server\'s sandbox did not let it write "{database}". '
        f'The operator can add "{database.parent}" to `sandbox.write`.]',
    ]
    assert f'add "{document}" to `sandbox.read`' in (await texts("own", f"open('{document}')"))[1]
    long_failure = f"(_ for _ in ()).throw(OSError(13, 'x' * 2000 + ' Permission denied', '{document}'))"
    assert f'add "{document}" to `sandbox.read`' in (await texts("own", long_failure))[1]
    assert await texts("own", "1 / 0") == ["division by zero"]
    # In a shared instance, the path could have been another user's.
    notice = (await texts("shared", write))[1]
    assert "sandbox refused something" in notice
    assert str(database) not in notice
    leak = f"open('{tmp_path}/' + os.environ['API_TOKEN'], 'w')"
    assert secret not in str(await texts("own", leak))
    await eventually(lambda: gateway.log.count("backend own: the sandbox did not let it") == 3)
    assert secret not in gateway.log


async def test_check_live_reports_what_was_refused_while_it_ran(start, tmp_path):
    line = f"echo >{tmp_path}/state; exec {sys.executable} {PROBE}"
    gateway = await start({"one": {"command": "sh", "args": ["-c", line]}})
    checked = await asyncio.to_thread(gateway.run, "check", "--live")
    assert checked.stderr.count(f'did not let it write "{tmp_path}/state"') == 1


def test_dev_says_so_and_goes_on_where_it_cannot_confine(monkeypatch, capsys):
    monkeypatch.setattr(confine, "landlock_version", lambda: 0)
    assert dev._backend(("server",), no_sandbox=False)["sandbox"] == "off"
    assert "runs unconfined, because this kernel has no Landlock" in capsys.readouterr().err


async def test_a_child_reaches_no_other_replica_and_not_the_redis_that_sentinel_names(
    start_cluster, redis_server
):
    master = await redis_server()
    watching = (f"sentinel monitor main 127.0.0.1 {master.port} 1", f'sentinel auth-pass main "{PASSWORD}"')
    unlisted = await redis_server(sentinel=True)
    # Sentinels find each other within seconds. This line spares the test that wait.
    known = f"sentinel known-sentinel main 127.0.0.1 {unlisted.port} {'a' * 40}"
    sentinel = await redis_server(*watching, known, sentinel=True)
    redis = {
        "url": f"redis://:{QUOTED}@main",
        "sentinels": [f"127.0.0.1:{sentinel.port}"],
        "sentinel_password": PASSWORD,
    }
    cluster = await start_cluster({"one": probe(sandbox={"network": True}, replicate=True)}, redis=redis)
    ports = [master.port, sentinel.port, unlisted.port]
    ports += [port for replica in cluster.replicas for port in (replica.port, replica.admin_port)]
    code = f"{{socket.socket().connect_ex(('127.0.0.1', port)) for port in {ports}}} == {{{errno.EACCES}}}"
    for replica in cluster.replicas:
        await eventually(functools.partial(attempt, await replica.client(), code))


async def test_a_child_reaches_no_redis_replica_and_no_backend_in_a_callers_file(
    start, redis_server, backend, tmp_path
):
    master = await redis_server()
    copy = await redis_server(f"replicaof 127.0.0.1 {master.port}", f'masterauth "{PASSWORD}"')
    with Redis(port=master.port, password=PASSWORD) as asked:
        await eventually(lambda: "slave0" in asked.info("replication"))
    crm = await backend("modern", "http")
    put(tmp_path / "urls/acme", f"127.0.0.1:{crm.port}")
    backends = {
        "one": probe(sandbox={"network": True}),
        "crm": {"url": f"http://${{file:{tmp_path}/urls/{{tenant}}}}/mcp"},
    }
    client = await (await start(backends, redis=master.url, secret="s" * 32)).client()
    code = "socket.socket().connect_ex(('127.0.0.1', {})) == " + str(errno.EACCES)
    await eventually(functools.partial(attempt, client, code.format(copy.port)))
    await client.call("crm_echo", {"text": "a"})
    await eventually(functools.partial(attempt, client, code.format(crm.port)))


async def test_a_reload_that_adds_a_secret_in_args_replaces_the_children_that_could_read_it(start):
    gateway = await start({"one": probe()})
    client = await gateway.client()
    code = f"bool(Path('/proc/{gateway.process.pid}/cmdline').read_text())"
    assert await attempt(client, code) is True
    gateway.config["backends"]["db"] = probe("postgresql://app:x8Kq2Zp0aB7mN4vC@db.invalid/crm")
    await gateway.reloading(gateway.write_config)
    reply = await client.call("one_attempt", {"code": code})
    assert reply.result["content"][0]["text"] == f'"{DENIED}"'
