"""The store that replicas share.

One script runs at a time, and carries everything that has come up since the last: the checks of
concurrent calls, values, leases and messages. Each replica reads its messages from one list.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable
from contextlib import suppress
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
from prometheus_client import Counter, Gauge
from redis.exceptions import RedisError

from gateway.base.cache import Cache
from gateway.base.sealing import Sealer
from gateway.base.tasks import FAILURES, spawn, supervise
from gateway.cluster.memory import PINNED, MemoryStore
from gateway.cluster.messages import ContactLost, Message, NewerFormat, read_message, topic_of
from gateway.cluster.redis.client import connect_blocking
from gateway.cluster.redis.keepalive import Keepalive
from gateway.cluster.redis.location import Location
from gateway.cluster.redis.receipts import Receipts
from gateway.cluster.redis.table import RedisTable, digest
from gateway.cluster.redis.timeouts import LagAwareTimeout
from gateway.cluster.store import MAX_UNSENT, RESTATE_SECONDS, Exceeded, LimitSet, StoreDown
from gateway.config.redis import RedisSettings
from gateway.config.units import Address
from gateway.protocol.messages import encode
from gateway.protocol.numbers import decode_json
from gateway.workers.jobs import LARGE
from gateway.workers.pacing import rest

T = TypeVar("T")

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 1
BEAT_SECONDS = 0.5
ALIVE_SECONDS = 5
"""A replica that is silent for this long loses its leases and its share of the concurrency limits.

A stalled replica is not silent: see Keepalive.
"""
MAX_INBOX = 256 * 2**20
MAX_SENDERS = 10_000

_UP = Gauge("mcp_gateway_redis_up", "1 while Redis answers")
_ERRORS = Counter("mcp_gateway_redis_errors_total", "Redis commands that failed or took too long")
_pack = msgspec.msgpack.Encoder(enc_hook=float).encode  # For counts and durations: Lua has only floats.


class _Batch:
    """The work for one run of the script. Each future gets the result of the item at its own position."""

    def __init__(self) -> None:
        self.limit_sets: list[LimitSet] = []
        self.admissions: list[asyncio.Future[Exceeded | None]] = []
        self.steps: list[tuple[Any, ...]] = []
        self.replies: list[asyncio.Future[Any] | None] = []
        self.values: list[bytes] = []
        """They are passed as arguments of their own, so that the script need not unpack them."""
        self.size = 0

    def attach(self, value: bytes) -> int:
        """Returns the value's position among the script's arguments."""
        self.values.append(value)
        self.size += len(value)
        return len(self.values) + 3  # The prefix, the replica and the batch come first.


class RedisStore:
    """A `SharedStore` on Redis. See that class and `Store` for what each public method does."""

    def __init__(self, settings: RedisSettings, sealer: Sealer) -> None:
        self.replica = secrets.token_hex(8)
        self.epoch = ""
        self.up = False
        self.up_since = 0.0
        self.others: set[str] = set()
        self.problem = ""
        self.is_unsafe = False
        self._location = Location(settings, TIMEOUT_SECONDS)
        script = files(__package__).joinpath("batch.lua").read_text()
        self._script = self._location.client.register_script(script)
        self._keepalive = self._new_keepalive()
        self._table_names: set[str] = set()
        self._sealer = sealer
        self._tls = settings.tls
        self._local = MemoryStore()
        """Counts what this replica holds, and decides alone while Redis is away."""
        self.events = self._local.events
        self._counts_to_write: set[str] = set()
        """The concurrency limits for which the next batch tells Redis how many slots we hold."""
        self._uncertain_counts: set[str] = set()
        """Limits of which Redis may think that we hold more than we do."""
        self._batch = _Batch()
        self._flushing: asyncio.Task[None] | None = None
        self._sent = 0
        self._dropped_event = False
        """Whether the others have missed an event that was for them all, and have yet to be told so."""
        self._received: Cache[str, int] = Cache(MAX_SENDERS)
        """The number of each other replica's latest message."""
        self._reading: asyncio.Task[None] | None = None
        self._beating: asyncio.Task[None] | None = None
        self._receipts = Receipts(self)

    def _new_keepalive(self) -> Keepalive:
        client = connect_blocking(self._location.settings, ALIVE_SECONDS)
        return Keepalive(client, self._location.prefix, self.replica)

    def addresses(self) -> list[Address]:
        return self._location.addresses

    async def other_servers(self) -> list[Address]:
        if not self.up:
            raise StoreDown
        return await self._with_timeout(self._location.other_servers(), extra_seconds=2)

    async def start(self) -> None:
        await self._recover()
        self._beating = supervise("redis_heartbeat", self._keep_beating)

    async def acquire(self, limits: LimitSet) -> Exceeded | None:
        if not self.up:
            return self._local.acquire_now(limits)
        admission: asyncio.Future[Exceeded | None] = asyncio.Future()
        batch = self._open_batch()
        batch.limit_sets.append(limits)
        batch.admissions.append(admission)
        try:
            return await admission
        except asyncio.CancelledError:
            if not admission.cancelled() and admission.result() is None:
                self.release(limits)
            raise

    def release(self, limits: LimitSet) -> None:
        self._local.release(limits)
        if self.up:
            self._counts_to_write.update([key for key, _ in limits.slots])
            self._open_batch()

    def pin(self, key: str) -> None:
        self._local.pin(key)
        self._pins_changed(key)

    def unpin(self, key: str) -> None:
        self._local.unpin(key)
        self._pins_changed(key)

    def _pins_changed(self, key: str) -> None:
        """A pin is counted like a slot, so it ends with this replica and is put back after an outage."""
        if self.up:
            self._counts_to_write.add(PINNED + key)
            self._open_batch()

    async def put(
        self, namespace: str, key: str, value: bytes, seconds: float, capacity: int, renew: bool = False
    ) -> list[str]:
        position = self._attach(value)
        evicted = await self._run_step("put", namespace, key, position, seconds, capacity, renew)
        return [old.decode() for old in evicted]

    async def get(self, namespace: str, key: str) -> bytes | None:
        value: bytes | None = await self._run_step("get", namespace, key)
        return value

    async def replace(self, namespace: str, key: str, old: bytes, new: bytes) -> bool:
        return bool(await self._run_step("replace", namespace, key, digest(old), self._attach(new)))

    async def delete(self, namespace: str, key: str) -> bool:
        return bool(await self._run_step("delete", namespace, key))

    async def use_once(self, namespace: str, key: str, seconds: float, capacity: int) -> bool:
        return bool(await self._run_step("use_once", namespace, key, seconds, capacity))

    def table(self, name: str) -> RedisTable:
        self._table_names.add(name)
        return RedisTable(name, self._run_step, self._attach)

    async def claim(self, lease: str) -> str:
        holder: bytes = await self._run_step("claim", lease)
        return holder.decode()

    async def resign(self, lease: str) -> None:
        await self._run_step("resign", lease)

    def publish(self, message: Message) -> None:
        self.events.emit(message)
        self.send(message)

    async def wait_until_delivered(self) -> None:
        await self._receipts.wait_for_all()

    def send(self, message: Message, replica: str = "", max_backlog: int = MAX_UNSENT) -> bool:
        if not self.up or self._batch.size > max_backlog:
            if not replica:
                self._dropped_event = True
            return False
        self._sent += 1
        envelope = (self.replica, self._sent, replica, topic_of(message), message)
        sealed = self._sealer.seal(encode(envelope), "message")
        batch = self._open_batch()
        batch.steps.append(("send", replica, batch.attach(sealed)))
        batch.replies.append(None)
        return True

    def _run_step(self, *step: Any) -> asyncio.Future[Any]:
        batch, reply = self._available_batch(), asyncio.get_running_loop().create_future()
        batch.steps.append(step)
        batch.replies.append(reply)
        return reply

    def _attach(self, value: bytes) -> int:
        return self._available_batch().attach(value)

    def _available_batch(self) -> _Batch:
        if not self.up or self._batch.size > MAX_UNSENT:
            raise StoreDown
        return self._open_batch()

    def _open_batch(self) -> _Batch:
        if self._flushing is None:
            self._flushing = spawn(self._flush())
        return self._batch

    async def _flush(self) -> None:
        try:
            while self._batch.limit_sets or self._batch.steps or self._counts_to_write:
                batch, self._batch = self._batch, _Batch()
                try:
                    self._deliver_results(batch, *await self._run_batch(batch))
                except StoreDown:
                    self._fall_back(batch)
                except Exception:
                    FAILURES.labels("redis_batch").inc()
                    log.exception("a batch of Redis commands failed unexpectedly")
                    self._fall_back(batch)
                    self._go_down("an internal error")  # What Redis has done of the batch is unknown.
                await asyncio.sleep(0)  # Lets the requests that were just answered add to the next batch.
        finally:
            self._flushing = None

    async def _run_batch(self, batch: _Batch) -> Any:
        keys, self._counts_to_write = self._counts_to_write, set()
        held = self._local.held
        keys.update([key for limits in batch.limit_sets for key, _ in limits.slots if key in held])
        try:
            if not self.up:
                raise StoreDown
            return await self._evaluate(batch, {key: held.get(key, 0) for key in keys})
        except Exception:
            self._uncertain_counts.update(
                keys, (key for limits in batch.limit_sets for key, _ in limits.slots)
            )
            raise

    def _evaluate(self, batch: _Batch, held: dict[str, int]) -> Awaitable[Any]:
        packed = _pack(
            {"held": held, "limit_sets": batch.limit_sets, "steps": batch.steps, "max_inbox": MAX_INBOX}
        )
        prefix = self._location.prefix
        arguments: list[Any] = [prefix, self.replica, packed, *batch.values]
        command = self._script([f"{prefix}replicas"], arguments, self._location.client)
        return self._with_timeout(command, extra_seconds=batch.size / 2**24)

    def _deliver_results(self, batch: _Batch, results: list[Any], refused: list[list[Any]]) -> None:
        refusals = {number: Exceeded(key.decode(), wait / 1000) for number, key, wait in refused}
        for number, admission in enumerate(batch.admissions):
            refusal = refusals.get(number)
            if refusal is None:
                self._local.hold(batch.limit_sets[number])
            if not admission.done():
                admission.set_result(refusal)
            elif refusal is None:
                self.release(batch.limit_sets[number])
        for reply, result in zip(batch.replies, results, strict=True):
            if reply and not reply.done():
                reply.set_result(result)

    def _fall_back(self, batch: _Batch) -> None:
        """Ends a batch that Redis did not run: limits are decided locally, and the other steps fail."""
        for limits, admission in zip(batch.limit_sets, batch.admissions, strict=True):
            if not admission.done():
                admission.set_result(self._local.acquire_now(limits))
        for reply in batch.replies:
            if reply and not reply.done():
                reply.set_exception(StoreDown())

    async def _with_timeout(self, command: Awaitable[T], extra_seconds: float = 0) -> T:
        """Awaits a command. If it fails or takes too long, marks Redis as down and raises StoreDown."""
        try:
            async with LagAwareTimeout(TIMEOUT_SECONDS + extra_seconds):
                return await command
        except (RedisError, OSError) as error:
            _ERRORS.inc()
            problem = (self._tls and self._tls.problem) or str(error) or "it does not answer"
            if not self.problem:
                log.error("Redis is unavailable, so this process goes on alone: %s", problem)
            self._go_down(problem)
            raise StoreDown from None

    def _go_down(self, problem: str) -> None:
        self.problem = problem
        self._keepalive.pause()
        if self.up:
            self.up, self.others = False, set()
            self._uncertain_counts.update(self._local.held)
            _UP.set(0)
            if self._reading and self._reading is not asyncio.current_task():
                self._reading.cancel()
            self.events.emit(ContactLost(replica=self.replica))

    async def _connect(self) -> None:
        location = self._location
        before = (location.settings, location.prefix)
        try:
            await self._with_timeout(location.find(), extra_seconds=2)
        finally:
            if (location.settings, location.prefix) != before:
                self._keepalive.close()
                self._keepalive = self._new_keepalive()
        server = await self._with_timeout(location.client.info(), extra_seconds=2)
        self._refuse_eviction(server.get("maxmemory_policy", ""))
        self.epoch = server.get("run_id", "")

    def _refuse_eviction(self, policy: str) -> None:
        was_unsafe, self.is_unsafe = self.is_unsafe, policy.startswith("allkeys-")
        if self.is_unsafe:
            self._go_down(
                f"its maxmemory-policy is {policy}, so when full it would forget revocations and connected "
                "accounts. Set it to noeviction or volatile-lru"
            )
            if not was_unsafe:
                log.error("Redis is not used: %s", self.problem)
            raise StoreDown

    async def _recover(self) -> None:
        with suppress(StoreDown):
            await self._connect()
            await self._evaluate(_Batch(), {})  # Tests a write: a full or read-only Redis still answers INFO.
            self.up = True
            self.up_since = time.monotonic() if self.problem else 0  # A first start is no outage.
            self._counts_to_write.update(self._local.held, self._uncertain_counts)
            self._uncertain_counts.clear()
            await self._heartbeat(expect_known=False)
            self._reading = supervise("redis_inbox", self._read_inbox)
            self._announce_loss()
            _UP.set(1)
            if self.problem:
                log.info("this replica shares its state through Redis again")
            self.problem = ""

    async def _heartbeat(self, expect_known: bool) -> None:
        names = await self._run_step("beat", ALIVE_SECONDS * 1000, list(self._table_names))
        alive = {name.decode() for name in names}
        if expect_known and self.replica not in alive:
            log.error(
                "this replica was taken for dead and has lost its leases: it was frozen for too long, "
                "or its keys were deleted. It is joining again"
            )
            self._go_down("it was taken for dead")
            await self._recover()
            return
        self._keepalive.renew()
        gone, self.others = self.others - alive, alive - {self.replica}
        for replica in gone:
            self.events.emit(ContactLost(replica=replica))

    async def _keep_beating(self) -> None:
        restated = time.monotonic()
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if time.monotonic() - restated > RESTATE_SECONDS:
                restated = time.monotonic()
                self._counts_to_write.update(self._local.held)  # Before their keys expire.
            with suppress(StoreDown):
                await (self._heartbeat(expect_known=True) if self.up else self._recover())
            if self._dropped_event and self.up:
                self._announce_loss()

    def _announce_loss(self) -> None:
        """Tells all replicas that messages may have been lost, so that they read the store again."""
        self._dropped_event = False
        self.publish(ContactLost(replica=self.replica))

    async def _read_inbox(self) -> None:
        inbox = f"{self._location.prefix}inbox:{self.replica}"
        while True:
            try:
                popped: Any = await self._with_timeout(
                    self._location.client.blmpop(2, 1, inbox, direction="LEFT", count=64), extra_seconds=7
                )
            except StoreDown:
                return
            except Exception:
                self._announce_loss()  # Messages may have been popped.
                raise
            if not popped:
                continue
            for sealed in popped[1]:
                try:
                    self._receive(sealed)
                except Exception:
                    FAILURES.labels("redis_inbox").inc()
                    log.exception("a message from another replica could not be read")
                    self._announce_loss()
                if len(sealed) > LARGE:
                    await rest()  # Each part of a large value takes about a millisecond.

    def _receive(self, sealed: bytes) -> None:
        if not sealed:  # The script leaves an empty message in an inbox that has overflowed.
            log.error(
                "messages from other replicas came faster than they were read, and some are lost; calls "
                "between those replicas have failed. This replica may be overloaded"
            )
            self._announce_loss()
            return
        plain = self._sealer.open(sealed, "message")
        if plain is None:
            log.error(
                "a message from another replica cannot be decrypted; give every replica the same `secret`"
            )
            return
        # The depth of what it carries was checked on arrival, and the envelope must not count against that.
        sender, number, addressee, topic, content = decode_json(plain)
        # A Redis that restarts from a snapshot would deliver a call a second time.
        if number <= (self._received.get(sender) or 0) or addressee not in ("", self.replica):
            return
        self._received.put(sender, number, math.inf)
        self.others.add(sender)
        try:
            message = read_message(topic, content)
        except NewerFormat:
            log.error(
                "another replica runs a release that cannot work beside this one; "
                "stop all replicas, and start them with one release"
            )
            return
        if message:
            self.events.emit(message)

    async def close(self) -> None:
        self._keepalive.close()
        for task in filter(None, (self._beating, self._reading)):
            task.cancel()
        with suppress(StoreDown):
            await self._run_step("beat", -1000, [])  # A lifetime that has run out takes us off the list.
        self.up = False
        await self._location.client.aclose()
