"""Reads a backend's large message without parsing it on the event loop. See `gateway.workers.unparsed`.

The ends of a result usually show whose it is, so it is passed on as it came, and a worker later parses and
filters it in one go. Any other large message first goes to a worker, which makes its outline.
"""

import asyncio
import re
from types import CoroutineType
from typing import Any

from gateway.backends.transports.interface import Receiver, bad_reply
from gateway.backends.transports.replies import EDGE, as_integer, decode_reply, id_of_unreadable
from gateway.protocol.errors import Failure
from gateway.protocol.large_json import Piece
from gateway.protocol.messages import TASK_METHODS, Json, encode, object_at
from gateway.protocol.questions import without_internal_keys
from gateway.protocol.skills import GET_SKILL, READ_DIRECTORY
from gateway.workers.in_flight import BytesInFlight, Owner, Reservation
from gateway.workers.jobs import LARGE, Payload
from gateway.workers.pool import workers
from gateway.workers.unparsed import (
    MAX_FIELD_SIZE,
    UNPARSED,
    Unparsed,
    outline_of,
    outline_of_error,
    outline_of_params,
    unparsed_in,
    whole,
)

MAX_BATCH = 64
MAX_WHOLE_SIZE = 2**20
_NEEDED_WHOLE = ("initialize", "server/discover", GET_SKILL, READ_DIRECTORY)
"""The gateway itself works with these results, so they are parsed, and may be MAX_WHOLE_SIZE at most."""

_RESULT_FIRST = re.compile(rb'\s*\{(?:\s*"(?:jsonrpc|id)"\s*:\s*"?[\w.]+"?\s*,){0,2}\s*"result"\s*:\s*\{')
# The adapters must see a question or a task, and an SDK writes these words near one end of it.
_NOT_FINAL = re.compile(rb'"(?:input_required|inputRequests|requestState|taskId)"')


class UnparsedResult(Unparsed):
    """A whole response, of which only the ends have been read. It stands for its result."""

    def __init__(self, json: Piece, request_id: int) -> None:
        super().__init__(json)
        self._request_id = request_id

    def _parse(self, json: bytes) -> Json:
        """Raises Failure unless the response is what its ends promised."""
        try:
            message = decode_reply(json)
        except ValueError as error:
            raise bad_reply(str(error)) from None
        if as_integer(message.get("id")) != self._request_id or message.get("jsonrpc") != "2.0":
            raise bad_reply("a response with no `jsonrpc`, or with two ids")
        if type(message["result"]) is not dict or message.get("error") is not None:
            raise bad_reply("a response with both a result and an error")
        return without_internal_keys(message["result"])


class ReplyReader:
    """Reads the messages of one pipe or stream, and reserves room for each large one as it arrives."""

    __slots__ = ("_in_flight", "_owner", "_receiver", "_reserved")

    def __init__(self, receiver: Receiver, in_flight: BytesInFlight, owner: Owner) -> None:
        self._receiver = receiver
        self._in_flight = in_flight
        self._owner = owner
        self._reserved: asyncio.Future[Reservation] | None = None

    def wait_for_room(self, size_so_far: int) -> asyncio.Future[Reservation] | None:
        """Call it while a message is unfinished. If it returns a future, read on only when that is done."""
        if size_so_far <= LARGE:
            return None
        if self._reserved is None:
            self._reserved = self._in_flight.reserve(self._owner)
        return None if self._reserved.done() else self._reserved

    def end_message(self) -> Reservation | None:
        """Gives up the room of the message that has just ended, unless the caller keeps the reservation."""
        reserved, self._reserved = self._reserved, None
        if reserved is None or reserved.cancel() or reserved.cancelled():
            return None
        return reserved.result()

    def decode(self, data: Payload) -> Any:
        """Returns a message, or a coroutine that does, which must end before the next message is passed on.

        Either raises ValueError if the data is not JSON.
        """
        if len(data) <= LARGE:
            return decode_reply(data)
        reservation = self.end_message()
        if reservation:
            reservation.resize(len(data))
        head, tail = data[:EDGE], data[-EDGE:]
        if _RESULT_FIRST.match(head) and (request_id := id_of_unreadable(data)):
            call = self._receiver.call_of(request_id)
            if call is None:
                return None  # Nobody waits for it any more.
            if call.method not in (*_NEEDED_WHOLE, *TASK_METHODS) and not _NOT_FINAL.search(head + tail):
                unparsed = UnparsedResult(data, request_id)
                unparsed.reservation = reservation
                return {"jsonrpc": "2.0", "id": request_id, "result": {UNPARSED: unparsed}}
        return self._decode_in_worker(data, reservation)

    async def decode_and_wait(self, data: Payload) -> Any:
        message = self.decode(data)
        return await message if type(message) is CoroutineType else message

    async def _decode_in_worker(self, data: Payload, reservation: Reservation | None) -> Any:
        try:
            outline = await workers.run(self._owner, _outline_of_text, Unparsed(data))
            for message in outline if isinstance(outline, list) else [outline]:
                await self._complete(message, reservation)
        except Failure as failure:
            raise ValueError(failure.detail) from None
        return outline

    async def _complete(self, message: Json, reservation: Reservation | None) -> None:
        result = object_at(message, "result")
        for part in (result, message.get("params"), object_at(message, "error").get("data")):
            if unparsed := unparsed_in(part):
                unparsed.reservation = reservation
        call = self._receiver.call_of(as_integer(message.get("id")) or 0)
        if call and call.method in _NEEDED_WHOLE and (unparsed := unparsed_in(result)):
            if len(unparsed) > MAX_WHOLE_SIZE:
                raise bad_reply(f"its answer to `{call.method}` is larger than {MAX_WHOLE_SIZE} bytes")
            message["result"] = await workers.run(self._owner, whole, result)


def _outline_of_text(text: Unparsed) -> Json | list[Json]:
    """A worker's job."""
    try:
        parsed = decode_reply(bytes(text.json))
    except ValueError as error:
        raise bad_reply(str(error)) from None
    if type(parsed) is not list:
        return _outline_of_message(parsed)
    if len(parsed) > MAX_BATCH:
        raise bad_reply(f"a large batch of more than {MAX_BATCH} messages")
    return [_outline_of_message(member) for member in parsed]


def _outline_of_message(message: Any) -> Json:
    outline: Json = {}
    for key in ("jsonrpc", "id", "method", "params", "result", "error"):
        if type(message) is not dict or key not in message:
            continue
        value = message[key]
        if len(encode(value)) <= MAX_FIELD_SIZE:
            outline[key] = value
        elif type(value) is not dict or key in ("jsonrpc", "id", "method"):
            raise bad_reply(f"a message with a malformed `{key}`")
        elif key == "error":
            outline[key] = outline_of_error(value)
        elif key == "params":
            outline[key] = outline_of_params(without_internal_keys(value))
        else:
            outline[key] = outline_of(without_internal_keys(value))
    return outline
