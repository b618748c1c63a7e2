"""Carries a large value between replicas in parts, so that neither parses or copies it in one go."""

import asyncio
import itertools
import math
import time
from typing import Any

from gateway.backends.transports.interface import backend_lost
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.cluster.messages import ContactLost, ForwardedCall, ForwardedPart, ForwardMessage
from gateway.cluster.store import MAX_UNSENT, SharedStore
from gateway.protocol.large_json import Piece
from gateway.protocol.messages import Json, without
from gateway.workers.pacing import paced
from gateway.workers.pool import workers
from gateway.workers.unparsed import UNPARSED, Unparsed, holds_outline, outlined_again, whole_result

PART_SIZE = 128 * 2**10
MAX_BACKLOG = 2 * PART_SIZE
"""A part waits while more than this waits for Redis, as other calls' commands go in the same batch."""
POLL_SECONDS, MAX_WAIT_SECONDS = 0.001, 30
MAX_TRANSFERS = 1024
TRANSFER_SECONDS = 60
"""What has come of a transfer is forgotten if no more comes for this long."""
MAX_REPLICAS = 1024
_BACKLOG_FOR_ABANDONING = 2 * MAX_UNSENT


class PartTransfers:
    """Sends texts in parts, and collects those that other replicas send."""

    def __init__(self, store: SharedStore) -> None:
        self._store = store
        self._numbers = itertools.count()
        self._arriving: Cache[tuple[str, int | None], tuple[bytearray, int]] = Cache(MAX_TRANSFERS)
        """By sender and transfer: the text so far, and its whole size."""
        self._readers: Cache[str, bool] = Cache(MAX_REPLICAS)
        store.events.subscribe(ForwardedPart, self._on_part)
        store.events.subscribe(ContactLost, self._on_contact_lost)

    def note_sender(self, message: ForwardMessage) -> None:
        if message.reads_parts and not self._readers.get(message.sender):
            self._readers.put(message.sender, True, math.inf)

    def are_read_by(self, replica: str) -> bool:
        return bool(self._readers.get(replica))

    async def detached(self, call: ForwardedCall, value: Json) -> tuple[Json, int | None]:
        """Takes what answers the call, and sends ahead the text of any outline in it.

        Returns what is left to send, and the number of the transfer if there was one.
        """
        if not holds_outline(value):
            return value, None
        if not call.reads_parts:  # This holds up the event loop, but only during an upgrade.
            return whole_result(value), None
        if type(value.get(UNPARSED)) is not Unparsed:
            value = await workers.run(call.caller, _as_one_outline, value)
        transfer = await self.send(call.caller, value[UNPARSED].json, call.sender)
        return without(value, UNPARSED), transfer

    def attached(self, message: ForwardMessage, value: Any) -> Any:
        """Undoes `detached`."""
        return value if message.transfer is None else value | {UNPARSED: Unparsed(self.take(message))}

    async def send(self, caller: Principal, text: Piece, replica: str) -> int:
        """Returns the number of the transfer. Raises Failure if Redis does not take it."""
        transfer = next(self._numbers)
        try:
            await self._send_parts(caller, memoryview(text), transfer, replica)
        except BaseException:
            self.abandon(transfer, replica)
            raise
        return transfer

    async def _send_parts(self, caller: Principal, view: memoryview, transfer: int, replica: str) -> None:
        async for start in paced(caller, range(0, len(view), PART_SIZE)):
            data = bytes(view[start : start + PART_SIZE])
            part = ForwardedPart(sender=self._store.replica, transfer=transfer, size=len(view), data=data)
            give_up_at = time.monotonic() + MAX_WAIT_SECONDS
            while not self._store.send(part, replica, MAX_BACKLOG):
                if not self._store.up or time.monotonic() > give_up_at:
                    raise backend_lost("Redis is down, or too much is waiting for it")
                await asyncio.sleep(POLL_SECONDS)

    def abandon(self, transfer: int, replica: str) -> None:
        """Has the replica free the parts that it has, since no message will claim them."""
        part = ForwardedPart(sender=self._store.replica, transfer=transfer, size=0, data=b"")
        self._store.send(part, replica, _BACKLOG_FOR_ABANDONING)

    def take(self, message: ForwardMessage) -> bytearray:
        """Returns the text that has come ahead of the message. Raises Failure if some of it has not."""
        text, size = self._arriving.get((message.sender, message.transfer)) or (bytearray(), None)
        self.discard(message)
        if len(text) != size:
            raise backend_lost("a part of a message between replicas was lost")
        return text

    def discard(self, message: ForwardMessage) -> None:
        self._arriving.discard((message.sender, message.transfer))

    def _on_part(self, part: ForwardedPart) -> None:
        key = (part.sender, part.transfer)
        if not part.size:
            self._arriving.discard(key)
            return
        text, _ = self._arriving.get(key) or (bytearray(), 0)
        text += part.data
        self._arriving.put(key, (text, part.size), TRANSFER_SECONDS)

    def _on_contact_lost(self, event: ContactLost) -> None:
        for key, _ in self._arriving.items():
            if event.replica in (key[0], self._store.replica):
                self._arriving.discard(key)


def _as_one_outline(result: Json) -> Json:
    """A worker's job. The outline that it returns holds the text of just that result."""
    return outlined_again(result, whole_result(result))
