"""Reading a request's body, within its bounds."""

from typing import Any

from gateway.auth.context import CallerContext
from gateway.protocol.errors import INVALID_REQUEST, Refusal, over_limit
from gateway.protocol.messages import object_at
from gateway.web.connection import HttpConnection
from gateway.workers.in_flight import BytesInFlight, Owner, Reservation
from gateway.workers.jobs import LARGE
from gateway.workers.large_requests import UnparsedArguments, outline_request, parse_body, split_tool_call
from gateway.workers.pool import workers
from gateway.workers.unparsed import Unparsed

MAX_WAITING_OF_USER, MAX_WAITING_OF_TENANT = 128, 512
"""Large bodies that wait for room. Until one is whole it is no call, so no other limit counts it."""
MAX_SPLIT_ON_LOOP = 2 * 2**20
"""Skipping over a call's arguments takes one or two milliseconds for each MiB."""


class BodyReader:
    """Reads the bodies of all requests to the MCP endpoint."""

    def __init__(self) -> None:
        self._in_flight = BytesInFlight()

    async def read(
        self, context: CallerContext, headers: dict[bytes, bytes], connection: HttpConnection
    ) -> Any:
        """Reads and parses the body. The connection enforces the read timeout."""
        media_type = headers.get(b"content-type", b"")
        if (
            media_type != b"application/json"
            and media_type.partition(b";")[0].strip().lower() != b"application/json"
        ):
            raise Refusal(
                "media_type", "The body must be application/json.", code=INVALID_REQUEST, status=415
            )
        if b"content-encoding" in headers and headers[b"content-encoding"] != b"identity":
            raise Refusal("media_type", "The body may not be compressed.", code=INVALID_REQUEST, status=415)
        body, reservation = connection.whole_body(), None
        if body is None:
            declared = int(headers.get(b"content-length", b"0").lstrip(b"0") or 0)
            _check_size(declared, context)
            body, reservation = await self._read_rest(context, connection, declared)
        _check_size(len(body), context)
        if len(body) <= LARGE:
            return parse_body(body)
        reservation = reservation or await self._reserve(context, connection, len(body))
        message = split_tool_call(body) if len(body) <= MAX_SPLIT_ON_LOOP else None
        if message is None:
            message = await workers.run(context.caller, outline_request, Unparsed(body))
        if type(message) is dict:
            arguments = object_at(message, "params").get("arguments")
            if type(arguments) is UnparsedArguments:
                arguments.reservation = reservation
        return message

    async def _read_rest(
        self, context: CallerContext, connection: HttpConnection, declared: int
    ) -> tuple[bytearray, Reservation | None]:
        most = context.limits.request_size
        if (
            declared <= LARGE
            and (body := await _body_within(min(LARGE, most), context, connection)) is not None
        ):
            return body, None
        reservation = await self._reserve(context, connection, declared or most)
        body = await _body_within(most, context, connection)
        assert body is not None  # A longer one has been refused.
        return body, reservation

    async def _reserve(self, context: CallerContext, connection: HttpConnection, size: int) -> Reservation:
        owner = Owner(context.caller.tenant, context.caller.user)
        of_user, of_tenant = self._in_flight.count_waiting(owner)
        if of_user >= MAX_WAITING_OF_USER or of_tenant >= MAX_WAITING_OF_TENANT:
            connection.discard_slowly()
            raise over_limit("upload", 1)
        with connection.read_timeout_suspended():
            return await self._in_flight.reserve(owner, size)


async def _body_within(size: int, context: CallerContext, connection: HttpConnection) -> bytearray | None:
    """Returns None if the body goes on past that size."""
    arrived = await connection.wait_for_body(size)
    if arrived is None:
        reason = connection.abort_reason or "aborted"
        status = 408 if reason == "read_timeout" else 400
        message = "The body did not arrive. Send the request again."
        raise Refusal(reason, message, code=INVALID_REQUEST, status=status)
    _check_size(arrived, context)
    return connection.whole_body()


def _check_size(size: int, context: CallerContext) -> None:
    context.audit.record.request_bytes = size
    if size > context.limits.request_size:
        message = (
            f"The body is larger than {context.limits.request_size} bytes. Send less, or ask the gateway's "
            "operator to raise `request_size`."
        )
        raise Refusal("request_size", message, code=INVALID_REQUEST, status=413)
