"""Two stores in this process, on a real Redis: for moments too short to hit from outside."""

import asyncio
from decimal import Decimal
from types import SimpleNamespace

import msgspec
import pytest

from gateway.backends.call import Call
from gateway.backends.replicas.leases import Leases
from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.base.sealing import Sealer
from gateway.clients.legacy.session import Session, SessionState
from gateway.clients.legacy.sessions import Sessions
from gateway.cluster.memory import MemoryStore
from gateway.cluster.messages import (
    ContactLost,
    ForwardedPart,
    LogLevelSet,
    ResourceSubscribed,
    ResourceUnsubscribed,
    SessionEnded,
    SessionNotification,
)
from gateway.cluster.redis import receipts
from gateway.cluster.redis import store as redis
from gateway.cluster.store import LimitSet, StoreDown
from gateway.config.redis import RedisSettings
from gateway.config.settings import Limits
from gateway.config.units import Rate
from gateway.protocol.errors import Failure, Refusal, missing_capability
from gateway.protocol.messages import MAX_DEPTH, decode, encode
from tests.support.cluster import SECRET
from tests.support.waiting import eventually

CALL = Call(InstanceKey(), Principal(tenant="acme", user="alice"), "tools/call", {}, Limits(), {})


class Replica:
    """Stands in for the pool of one backend, whose instance starts on a call and answers with `work()`."""

    name, settings = "b", SimpleNamespace(command="child")
    transports = SimpleNamespace(lock_of=lambda call: None)
    secrets = SimpleNamespace(can_rotate=False)

    def __init__(self, url):
        self.store = redis.RedisStore(RedisSettings(url=url), Sealer([SECRET]))
        self.leases = Leases(self.store, lambda tenant: Limits())
        self.leases.pools = {"b": self}
        self.running, self.lost = set(), []
        self.work = lambda: {"by": self.store.replica}
        self.store.events.subscribe(ContactLost, lambda event: self.lost.append(event.replica))

    def needs_lease(self, owner):
        return True

    def instance_keys(self):
        return self.running

    async def resolve_sharing(self, call):
        pass

    async def call(self, call):
        self.running.add(call.instance_key)
        return self.work()

    async def ask(self):
        async with asyncio.timeout(10):
            return await self.leases.call(self, CALL)


@pytest.fixture
async def server(redis_server):
    return await redis_server()


@pytest.fixture
async def replicas(server, monkeypatch):
    monkeypatch.setattr(redis, "BEAT_SECONDS", 0.05)
    both = [Replica(server.url) for _ in range(2)]
    for replica in both:
        await replica.store.start()
    await eventually(lambda: both[1].store.replica in both[0].lost)
    await asyncio.sleep(0.15)  # Leases are first tended a moment after the start.
    yield both
    await asyncio.gather(*(replica.leases.close() for replica in both))
    await asyncio.gather(*(replica.store.close() for replica in both))


async def test_a_replica_can_wait_until_the_others_have_its_message(replicas, monkeypatch):
    first, second = (replica.store for replica in replicas)
    levels = []
    second.events.subscribe(LogLevelSet, lambda message: levels.append(message.log_level))
    monkeypatch.setattr(receipts, "RECEIPT_SECONDS", 600)
    first.publish(LogLevelSet(session="s", log_level="debug"))
    await asyncio.wait_for(first.wait_until_delivered(), 10)
    assert levels == ["debug"]

    monkeypatch.setattr(receipts, "RECEIPT_SECONDS", 0.05)
    second.events.clear()  # Like a replica of the first release, it now sends no receipt.
    await asyncio.wait_for(first.wait_until_delivered(), 10)


async def test_slots_given_back_during_an_outage_are_free_after_it(server, replicas):
    first, second = (replica.store for replica in replicas)
    before, during = LimitSet(slots=[("before", 1)]), LimitSet(slots=[("during", 1)])
    assert await first.acquire(before) is None
    server.freeze()
    assert await first.acquire(during) is None  # Redis will run this too, when it wakes.
    both = LimitSet(slots=before.slots + during.slots)
    first.release(both)
    server.thaw()
    await eventually(lambda: first.up and second.up)
    await first.get("any", "thing")
    assert await second.acquire(both) is None


@pytest.mark.parametrize(
    ("fault", "cure"),
    [("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"), ("REPLICAOF 127.0.0.1 0", "REPLICAOF NO ONE")],
    ids=["full", "read-only"],
)
async def test_a_redis_that_takes_no_writes_is_down_until_it_does(server, replicas, fault, cure):
    replica, store = replicas[0], replicas[0].store
    replica.lost.clear()
    server.client.execute_command(fault)
    for _ in range(5):
        with pytest.raises(StoreDown):
            await store.put("shelf", "key", b"value", 60, 1)
        await asyncio.sleep(redis.BEAT_SECONDS)
    assert replica.lost.count(store.replica) == 1
    server.client.execute_command(cure)
    await eventually(lambda: store.up)
    assert await store.put("shelf", "key", b"value", 60, 1) == []


async def test_an_inbox_that_overflows_is_emptied_and_both_ends_learn_of_it(server, replicas, monkeypatch):
    monkeypatch.setattr(redis, "MAX_INBOX", 100_000)
    sender, receiver = (replica.store for replica in replicas)
    receiver._reading.cancel()
    for replica in replicas:
        replica.lost.clear()
    for _ in range(20):
        sender.send(SessionNotification(session="s", notification={"text": "x" * 30_000}), receiver.replica)
        await sender.get("any", "thing")
    assert server.client.llen(f"mcp-gateway:1:inbox:{receiver.replica}") <= 5
    receiver._reading = asyncio.create_task(receiver._read_inbox())
    await eventually(lambda: all(receiver.replica in replica.lost for replica in replicas))


async def test_a_lease_whose_claimer_has_left_is_still_served(replicas):
    first, second = replicas
    await first.store.claim('["b",["","",""]]')
    assert await second.ask() == {"by": first.store.replica}


async def test_a_lease_is_not_released_while_a_claim_is_under_way(replicas):
    first, second = replicas
    await first.ask()
    first.running.clear()
    await asyncio.gather(first.leases._claim(("b", InstanceKey()), False), first.leases._release_unused())
    assert await first.ask() == await second.ask()


async def test_a_lease_is_not_released_while_a_call_waits_to_start_its_child(replicas):
    first, second = replicas

    async def wait_then_start(call):
        await first.leases._release_unused()
        return {"holder": await second.store.claim('["b",["","",""]]')}

    first.call = wait_then_start
    assert await first.ask() == {"holder": first.store.replica}


async def test_a_call_that_was_given_up_for_lost_does_not_run_on(replicas):
    owner, other = replicas
    await owner.ask()
    owner.call = lambda call: asyncio.Future()
    asking = asyncio.create_task(other.ask())
    await eventually(lambda: owner.leases._forwarder.serving)
    other.store.events.emit(ContactLost(replica=owner.store.replica))
    with pytest.raises(Failure, match="may have run"):
        await asking
    await eventually(lambda: not owner.leases._forwarder.serving, 5)


async def test_a_forwarded_call_ends_as_it_would_have_at_home(replicas):
    owner, other = replicas
    await owner.ask()

    def refuse():
        raise missing_capability({"roots": {}})

    owner.work = refuse
    with pytest.raises(Refusal) as refusal:
        await other.ask()
    assert vars(refusal.value) == vars(missing_capability({"roots": {}}))
    owner.work = lambda: 1 / 0
    with pytest.raises(Failure, match="may have run"):
        await other.ask()


async def test_a_rate_is_the_same_in_redis_as_in_memory(replicas):
    for rate in ("1/900ms", "1/1.9s", "3/hour"):
        shared, alone = [
            await asyncio.gather(*(store.acquire(LimitSet([(rate, Rate.parse(rate))])) for _ in range(4)))
            for store in (replicas[0].store, MemoryStore())
        ]
        assert shared.count(None) == alone.count(None)
        assert shared[-1].retry_after == pytest.approx(alone[-1].retry_after, abs=0.3)


async def test_numbers_and_deep_values_are_forwarded_as_they_are(replicas):
    owner, other = replicas
    await owner.ask()
    deep = "[" * (MAX_DEPTH - 2) + "]" * (MAX_DEPTH - 2)
    text = f'{{"amount":12345678901234567.89,"count":{10**30},"deep":{deep}}}'.encode()

    async def echo(call):
        return call.params

    owner.call = echo
    call = msgspec.structs.replace(CALL, params=decode(text))
    assert encode(await asyncio.wait_for(other.leases.call(other, call), 10)) == text


async def test_a_forwarded_call_that_cannot_be_read_is_answered(replicas):
    owner, other = replicas
    await owner.ask()
    call = msgspec.structs.replace(CALL, caller=Principal(tenant="acme", user=None))
    with pytest.raises(Failure, match="may have run"):
        await asyncio.wait_for(other.leases.call(other, call), 10)


async def test_a_batch_that_raises_leaves_nobody_waiting(replicas):
    store = replicas[0].store
    asked = (
        store.get("shelf", "a lone surrogate cannot be packed: \ud800"),
        store.acquire(LimitSet(slots=[("s", 1)])),
    )
    read, taken = await asyncio.wait_for(asyncio.gather(*asked, return_exceptions=True), 10)
    assert type(read) is StoreDown
    assert taken is None
    await eventually(lambda: store.up)
    await store.get("any", "thing")
    assert await replicas[1].store.acquire(LimitSet(slots=[("s", 1)])) is not None


async def test_a_bad_message_or_subscriber_does_not_stop_the_inbox(server, replicas):
    sender, receiver = (replica.store for replica in replicas)
    heard = []
    receiver.events.subscribe(SessionEnded, lambda event: 1 / 0)
    receiver.events.subscribe(SessionEnded, heard.append)
    server.client.rpush(f"mcp-gateway:1:inbox:{receiver.replica}", Sealer([SECRET]).seal(b"[]", "message"))
    sender.publish(SessionEnded(session="s"))
    assert await eventually(lambda: heard) == [SessionEnded(session="s")]


async def test_the_others_are_told_when_an_event_for_them_was_dropped(replicas):
    sender, receiver = replicas
    receiver.lost.clear()
    assert not sender.store.send(SessionEnded(session="s"), max_backlog=-1)
    await eventually(lambda: sender.store.replica in receiver.lost)


async def test_the_pins_of_a_dead_replica_protect_nothing(server, replicas):
    first, second = (replica.store for replica in replicas)
    second.pin("ours")
    server.client.hset("mcp-gateway:1:held:pinned/theirs", "a replica that is gone", 1)
    for key in ("ours", "theirs"):
        await second.put("shelf", key, b"", 60, 2)
    assert await first.put("shelf", "new", b"", 60, 2) == ["theirs"]


def sessions_on(store):
    return Sessions(
        SimpleNamespace(limits_of=lambda tenant: Limits(), limits_for=lambda caller: Limits()),
        store,
        Sealer([SECRET]),
    )


def new_session(store, capabilities, **state):
    return Session("id", CALL.caller, SessionState("2025-11-25", capabilities, **state), store)


async def test_changes_that_two_replicas_make_to_a_session_at_once_are_all_kept(replicas):
    both = [sessions_on(replica.store) for replica in replicas]
    capabilities = {"experimental": {"limit": Decimal("12345678901234567.89")}}
    await both[0].begin(new_session(replicas[0].store, capabilities, subscriptions={"old"}))
    copies = [await sessions.find("id", CALL.caller) for sessions in both]
    await asyncio.gather(
        both[0].amend(copies[0], LogLevelSet(session="id", log_level="debug")),
        both[1].amend(copies[1], LogLevelSet(session="id", log_level="error")),
        *(
            both[n % 2].amend(copies[n % 2], ResourceSubscribed(session="id", uri=f"uri{n}"))
            for n in range(6)
        ),
        both[0].amend(copies[0], ResourceUnsubscribed(session="id", uri="old")),
        both[1].save(copies[1]),
    )
    stored = (await sessions_on(replicas[0].store).find("id", CALL.caller)).state
    assert stored.subscriptions == {f"uri{n}" for n in range(6)}
    assert stored.capabilities == capabilities
    await eventually(lambda: copies[0].state == copies[1].state == stored, 5)


async def test_a_renewal_does_not_undo_a_change_that_its_replica_has_not_heard_of(replicas):
    both = [sessions_on(replica.store) for replica in replicas]
    await both[0].begin(new_session(replicas[0].store, {}))
    copies = [await sessions.find("id", CALL.caller) for sessions in both]
    replicas[1].store._reading.cancel()
    await both[0].amend(copies[0], ResourceSubscribed(session="id", uri="uri"))
    await both[1].save(copies[1])
    assert (await sessions_on(replicas[0].store).find("id", CALL.caller)).state.subscriptions == {"uri"}


async def test_a_renewal_does_not_bring_back_a_session_that_has_just_ended(replicas):
    for stores in ([replica.store for replica in replicas], [MemoryStore()] * 2):
        first, second = map(sessions_on, stores)
        await first.begin(new_session(stores[0], {}))
        late = await second.find("id", CALL.caller)
        await first.end(await first.find("id", CALL.caller))
        await second.save(late)
        assert await stores[0].get(f"sessions/user/{CALL.caller.key}", "id") is None
        for sessions in (first, second):
            with pytest.raises(Refusal, match="Unknown session"):
                await sessions.find("id", CALL.caller)


@pytest.mark.parametrize("ending", ["cancelled", "not_sent"])
async def test_the_parts_of_a_call_that_is_given_up_are_not_kept(replicas, monkeypatch, ending):
    sender, receiver = (replica.leases._forwarder for replica in replicas)
    address, parts = replicas[1].store.replica, []
    monkeypatch.setattr(sender._parts, "are_read_by", lambda replica: True)
    call = msgspec.structs.replace(CALL, params={"arguments": msgspec.Raw(encode({"a": "x" * 2**22}))})
    forwarding = asyncio.create_task(sender.forward(address, "b", call))
    replicas[1].store.events.subscribe(ForwardedPart, parts.append)
    if ending == "cancelled":
        replicas[1].store.events.subscribe(ForwardedPart, lambda part: forwarding.cancel())
    else:
        monkeypatch.setattr("gateway.backends.replicas.forwarding._BACKLOG_FOR_CALLS", -1)
    with pytest.raises(asyncio.CancelledError if ending == "cancelled" else StoreDown):
        await forwarding
    await eventually(lambda: parts and not receiver._parts._arriving)
