"""Keeps what a backend sends within `output_size`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from gateway.policy.framing import frame_text, frame_untrusted
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.messages import Json, encode
from gateway.protocol.schemas import Schema

MIN_OUTPUT_SIZE = 2048


class Bounded(NamedTuple):
    result: Json
    size: int
    cut: bool = False
    rest: str = ""


def bound_result(
    result: Json,
    limit: int,
    *,
    tool: bool,
    overflow: Literal["truncate", "page", "reject"],
    output_schema: Schema | None = None,
    untrusted_from: str = "",
    next_page: Callable[[], str] | None = None,
) -> Bounded:
    if untrusted_from:
        result = frame_untrusted(result, untrusted_from)
    size = len(encode(result))
    if size > limit:
        raise Failure("output_size", f"The result has {size} bytes, over the bound of {limit}.")
    return Bounded(result, size)


def split_pages(rest: str, limit: int, untrusted_from: str = "") -> list[str]:
    step = limit // 12
    pages = [rest[start : start + step] for start in range(0, len(rest), step)]
    return [frame_text(page, untrusted_from) for page in pages] if untrusted_from else pages


def bound_error(error: RpcError, limit: int) -> RpcError:
    fits = len(encode(error.as_json())) <= limit
    return error if fits else RpcError(error.code, error.message[: limit // 12])


def bound_notification(message: Json, limit: int) -> Json | None:
    return message if len(encode(message)) <= limit else None
