"""Stands in for JSON that is too large to parse on the event loop.

A large object from a backend, such as a result or a notification's parameters, travels as an outline: the
few short fields by which it is routed, and its whole text under the key UNPARSED. A job that needs the rest
calls `whole`, and that moves the job to a worker. An outline cannot be encoded, so none is sent on unchecked.
"""

from pickle import PickleBuffer
from typing import Any

import msgspec

from gateway.protocol.budget import budget
from gateway.protocol.errors import RpcError
from gateway.protocol.large_json import Piece
from gateway.protocol.messages import Json, decode, encode, object_at
from gateway.protocol.questions import TOOL_USE_FIELDS
from gateway.workers.in_flight import Reservation
from gateway.workers.jobs import LARGE

UNPARSED = "gateway/unparsed"
MAX_FIELD_SIZE = 16 * 2**10
"""An outline leaves out a field that is longer than this as JSON."""

_ROUTING_FIELDS = (
    *("resultType", "requestState", "taskId", "status", "_meta"),
    *("progressToken", "progress", "total", "level", "uri", "requestId", "mode", "url", "elicitationId"),
)


class Unparsed:
    """The text of a JSON object that has not been checked yet."""

    def __init__(self, json: Piece) -> None:
        self.json = json
        self.reservation: Reservation | None = None
        """Keeps its room among the bytes in flight."""

    def __len__(self) -> int:
        return len(self.json)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"json": PickleBuffer(self.json), "reservation": None}

    def parse(self) -> Json:
        """If the text is large, a job that calls this on the event loop is run again in a worker."""
        if len(self.json) > LARGE:
            budget.use_up()
        budget.check()
        return self._parse(bytes(self.json))

    def _parse(self, json: bytes) -> Json:
        parsed: Json = decode(json)
        return parsed


def outline_of(value: Json) -> Json:
    return short_fields(value, _ROUTING_FIELDS) | {UNPARSED: Unparsed(encode(value))}


def outline_of_params(params: Json) -> Json:
    """A question's outline also shows whether it offers tools, since that decides who can answer it."""
    return outline_of(params) | {key: None for key in TOOL_USE_FIELDS if key in params}


def outlined_again(given: Json, changed: Json) -> Json:
    """Returns the outline of a result that a job has changed, with the notice that `given` may have.

    An outline has `content` only if the gateway has added a notice of a restart.
    """
    return outline_of(changed) | short_fields(given, ("content",))


def short_fields(value: Json, keys: tuple[str, ...]) -> Json:
    return {key: value[key] for key in keys if key in value and len(encode(value[key])) <= MAX_FIELD_SIZE}


def unparsed_in(value: object) -> Unparsed | None:
    """None unless the value is an outline. A peer can write the key, but not such a value."""
    found = value.get(UNPARSED) if type(value) is dict else None
    return found if isinstance(found, Unparsed) else None


def holds_outline(result: Json) -> bool:
    """Whether `whole_result` has anything to parse."""
    asked = object_at(result, "inputRequests").values()
    parts = [result, *(each.get("params") for each in asked if type(each) is dict)]
    return any(map(unparsed_in, parts))


def whole(value: Json) -> Json:
    """Returns the object that an outline stands for, with what an adapter has changed in its routing fields.

    Any other object is returned as it is.
    """
    unparsed = unparsed_in(value)
    if unparsed is None:
        return value
    return unparsed.parse() | {key: value[key] for key in _ROUTING_FIELDS if key in value}


def whole_error(error: RpcError) -> RpcError:
    """A large error keeps its code, and its message if that is short. Its `data` outlines the error."""
    if unparsed_in(error.data) is None:
        return error
    original = whole(error.data)
    return RpcError(error.code, error.message or str(original.get("message", "")), original.get("data"))


def whole_result(result: Json) -> Json:
    """Like `whole`, and also for the questions that a legacy backend's adapter has gathered into a result."""
    result = whole(result)
    asked = result.get("inputRequests")
    if type(asked) is not dict:
        return result
    return result | {"inputRequests": {key: _with_whole_params(each) for key, each in asked.items()}}


def _with_whole_params(message: Any) -> Any:
    if type(message) is dict and unparsed_in(message.get("params")) is not None:
        return message | {"params": whole(message["params"])}
    return message


def outline_of_error(error: Json) -> Json:
    """See `whole_error`."""
    return short_fields(error, ("code", "message")) | {"data": {UNPARSED: Unparsed(encode(error))}}


def size_of(value: Any) -> int:
    """About the size of a value as JSON. It may hold outlines and LargeJson, which are not copied."""
    sizes: list[int] = []
    encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=lambda large: sizes.append(len(large)))
    return len(encoder.encode(value)) + sum(sizes)
