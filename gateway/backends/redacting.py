"""Jobs that take a backend's secrets out of a message that goes on to the catalog or to another replica.

Each takes a message or its outline, and returns the same.
"""

from typing import Any

from gateway.output.redaction.listed_schemas import with_usable_schemas
from gateway.output.redaction.redactor import Redactor
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.messages import Json
from gateway.workers.unparsed import (
    holds_outline,
    outline_of,
    outline_of_error,
    outlined_again,
    unparsed_in,
    whole,
    whole_error,
    whole_result,
)


def redacted_result(redactor: Redactor, given: Json) -> Json:
    """It may be a page of a list."""
    result = whole_result(given)
    redacted = redactor.json(result)
    if redacted is result:
        return given
    if type(redacted.get("tools")) is list:
        redacted["tools"] = list(map(with_usable_schemas, result["tools"], redacted["tools"]))
    if "nextCursor" in result:  # It goes back to the backend, and to nobody else.
        redacted["nextCursor"] = result["nextCursor"]
    return outlined_again(given, redacted) if holds_outline(given) else redacted


def redacted_notification(redactor: Redactor, message: Json) -> Json | None:
    given = message["params"]
    try:
        redacted = redactor.json(message | {"params": whole(given)})
    except Failure:
        return None
    return redacted | {"params": outline_of(redacted["params"])} if unparsed_in(given) else redacted


def redacted_error(redactor: Redactor, given: RpcError) -> tuple[str, Any]:
    """Returns its message and its data."""
    error = whole_error(given)
    message, data = redactor.text(error.message), redactor.json(error.data)
    if error is given:
        return message, data
    outline = outline_of_error({"message": message, "data": data})
    return outline.get("message", ""), outline["data"]
