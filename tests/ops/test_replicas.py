"""One command covers every replica, whether or not they share a data folder."""

import shutil

import pytest
import yaml
from redis import Redis

from gateway.config.settings import load_settings
from gateway.ops.api.signing import sign
from tests.ops.helpers import history, report, run
from tests.support.calls import pid_of
from tests.support.redis import PASSWORD
from tests.support.waiting import eventually


@pytest.mark.parametrize("share_folder", [True, False])
async def test_commands_reach_every_replica(start_cluster, backend, share_folder):
    cluster = await start_cluster({"b": await backend()})
    first, second = cluster.replicas
    token = cluster.token("bob")
    if not share_folder:
        await second.stop()
        shutil.copytree(
            cluster.folder / "data", cluster.folder / "other", ignore=shutil.ignore_patterns("history")
        )
        config = yaml.safe_load(second.config_file.read_text()) | {"data_dir": "other"}
        second.config_file.write_text(yaml.safe_dump(config))
        await second.start()
    alice, bob = await first.client(), await second.client(token=token)
    pids = {await pid_of(alice), await pid_of(bob)}

    async def both_are_well():
        status = await report(first, "status")
        return status["well"] and len(status["replicas"]) == 2

    await eventually(both_are_well)
    rows = [row for row in (await report(first, "ps"))["instances"] if row["user"]]
    assert {row["pid"] for row in rows} == pids
    assert len({row["replica"] for row in rows}) == 2
    await eventually(lambda: history(first, "--user", "bob", "--tool", "whoami"))
    await eventually(lambda: history(second, "--user", "alice", "--tool", "whoami"))
    assert [line["user"] for line in await history(first, "--tool", "whoami")] == ["alice", "bob"]

    assert len((await report(first, "stop", "--backend", "b", "--user", "bob"))["instances"]) == 1
    assert await pid_of(bob) not in pids
    assert (await run(first, "disable", "echo")).exit_code == 0
    assert "echo" not in await bob.names()
    assert (await run(second, "enable", "echo")).exit_code == 0
    assert "echo" in await alice.names()

    cluster.redis.kill()
    disabled = await run(first, "disable", "echo")
    assert disabled.exit_code == 1
    assert "Redis cannot be reached" in disabled.stderr
    assert (await alice.call("echo")).error
    assert (await run(first, "status")).exit_code == 1


async def test_an_outage_of_redis_does_not_let_a_signed_request_serve_again(start_cluster, backend):
    cluster = await start_cluster({"b": await backend()})
    first, second = cluster.replicas
    secret = load_settings(first.config_file).secret[0]

    async def post(replica, authorization):
        headers = {"Authorization": authorization}
        async with replica.http.post(f"{replica.admin}/api/ps", data=b"{}", headers=headers) as reply:
            return reply.status

    before = sign(secret, "POST", "/api/ps", b"{}", "olga")
    assert await post(first, before) == 200
    with Redis(port=cluster.redis.port, password=PASSWORD) as redis:
        # This is what a full Redis may do under a `volatile-*` policy.
        for key in redis.scan_iter():
            if redis.pttl(key) > 0:
                redis.delete(key)
    assert await post(second, before) == 401
    cluster.redis.freeze()
    await cluster.reaches("mcp_gateway_redis_up", 0)
    assert await post(first, before) == 401
    during = sign(secret, "POST", "/api/ps", b"{}", "olga")
    assert await post(first, during) == 200
    cluster.redis.thaw()
    await cluster.reaches("mcp_gateway_redis_up", 2)
    assert await post(second, during) == 401
    assert await post(second, sign(secret, "POST", "/api/ps", b"{}", "olga")) == 200
