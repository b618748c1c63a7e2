"""The provider rotates refresh tokens, and ends the grant if one is used twice."""

import asyncio

from tests.accounts.world import CLIENT, URL, connect
from tests.support.waiting import eventually, is_listening

CALL = ("tools/call", {"name": "notes_whoami"})


async def whoami(client):
    return (await client.call("notes_whoami")).text


async def begin_refresh(world, client):
    """Returns a call whose refresh the provider has made, and holds back the answer to."""
    before = world.state(hold=True)["refreshes"]
    call = asyncio.create_task(client.once(*CALL))
    await eventually(lambda: world.state()["refreshes"] > before)
    return call


async def refreshes_again(world, gateway):
    """The backend refuses the access token, so the refresh token must be the latest."""
    client = await world.client(gateway)
    assert await whoami(client) == "wonderland"
    world.control("end")
    assert "try again" in (await client.call("notes_whoami")).failure
    assert await whoami(client) == "wonderland"


async def due(world, gateway, client):
    """Connects with a token that is soon due, and that is followed by lasting ones."""
    world.state(seconds=1)
    await connect(gateway, client)
    world.state(seconds=600)
    await asyncio.sleep(1)


async def test_replicas_refresh_once_and_mend_an_old_snapshot(world, start_cluster):
    cluster = await start_cluster(world.notes(**CLIENT), url=URL, issuers=world.issuers)
    alice = await world.client(cluster)
    await due(world, cluster, alice)
    cluster.redis.client.save()
    old = cluster.redis.client.hvals("mcp-gateway:1:table:accounts")
    assert await asyncio.gather(*(whoami(alice) for _ in range(16))) == ["wonderland"] * 16
    assert world.state()["refreshes"] == 1

    cluster.redis.kill()
    await cluster.redis.start()
    await eventually(lambda: cluster.redis.client.hvals("mcp-gateway:1:table:accounts") != old)
    await cluster.reaches("mcp_gateway_redis_up", 2)
    await refreshes_again(world, cluster)
    assert world.state()["refreshes"] == 2


async def test_a_token_outlasts_its_caller_a_failing_store_and_a_shutdown(world, start, redis_server):
    redis = await redis_server("appendonly yes", "appendfsync always")
    gateway = await start(
        world.notes(**CLIENT), url=URL, issuers=world.issuers, redis=redis.url, secret="s" * 32
    )
    alice = await world.client(gateway)
    await due(world, gateway, alice)
    call = await begin_refresh(world, alice)
    call.cancel()
    await alice.close()
    await gateway.audited(tool="notes_whoami", outcome="cancelled")
    redis.kill()
    stopping = asyncio.create_task(gateway.stop())
    await eventually(lambda: not is_listening(gateway.port))
    await asyncio.sleep(0.5)
    assert not stopping.done()
    world.state(hold=False)
    assert await stopping == 0

    await redis.start()
    await gateway.start()
    await refreshes_again(world, gateway)
    assert world.state()["refreshes"] == 2


async def test_a_provider_that_is_down_ends_no_connection(world, start):
    gateway = await start(world.notes(**CLIENT), url=URL, issuers=world.issuers)
    alice = await world.client(gateway)
    await due(world, gateway, alice)
    world.state(down=True)
    assert "cannot be renewed now" in (await alice.call("notes_whoami")).failure
    assert await alice.names() == ["notes_disconnect"]
    world.state(down=False)

    async def served():
        return not (await alice.call("notes_whoami")).result.get("isError")

    await eventually(served)
    assert await gateway.metric("mcp_gateway_credential_requests_total", outcome="ok") == 1
