"""Serves the admin API. Each request gets an audit line."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gateway.base.cache import Cache
from gateway.cluster.store import SharedStore, Store, StoreDown
from gateway.config.reader import ConfigError
from gateway.ops.api.operations import Handlers
from gateway.ops.api.signing import MAX_AGE_SECONDS, SCHEME, BadSignature, verify
from gateway.ops.errors import OperationError
from gateway.ops.operator import Operator
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import encode
from gateway.telemetry.audit import AuditLog
from gateway.telemetry.operators import operator_record
from gateway.telemetry.record import ACTION_PREFIX, MAX_DETAIL, READ_PREFIX, Record
from gateway.web.server import client_address

log = logging.getLogger(__name__)

MAX_BODY_SIZE = 2**20
MAX_NONCES = 100_000
NONCE_SECONDS = 3 * MAX_AGE_SECONDS
"""Longer than a request is valid, whichever way its clock is wrong."""


class AdminApi:
    """Whoever has the gateway's secret operates every tenant."""

    def __init__(self, handlers: Handlers, secrets: Sequence[str], store: Store, audit_log: AuditLog) -> None:
        self._handlers = {operation.name: (operation, handler) for operation, handler in handlers.items()}
        self._secrets = secrets
        self._store = store
        self._audit_log = audit_log
        self._started = time.time()
        self._seen: Cache[str, bool] = Cache(MAX_NONCES)
        """The nonces that this replica has accepted. While Redis is down, the store does not know them."""

    async def serve(self, request: Request) -> Response:
        address, name = client_address(request.scope), request.path_params["name"][:64]
        try:
            body = await _read_body(request)
            operator = Operator(await self._verified_name(request, body), address=address)
        except BadSignature as error:
            record = Record(datetime.now(UTC), address, method=READ_PREFIX + name)
            response = _refuse(record, 401, "signature", str(error))
            response.headers.update({"WWW-Authenticate": SCHEME, "Connection": "close"})
            self._audit_log.write(record, None)
            return response
        record = operator_record(operator.name, READ_PREFIX + name, address)
        if request.method == "POST":
            response = await self._run(operator, name, body, record)
        else:
            response = _refuse(record, 405, "http_method", "Use POST.")
        if record.decision == "deny" or not record.method.startswith(ACTION_PREFIX):
            record.status, record.request_bytes = response.status_code, len(body)
            record.response_bytes = len(response.body)
            record.duration_ms = round((time.time() - record.time.timestamp()) * 1000, 3)
            self._audit_log.write(record, None)
        return response

    async def _verified_name(self, request: Request, body: bytes) -> str:
        header = request.headers.get("authorization", "")
        signed = verify(self._secrets, request.method, request.scope["path"], body, header)
        # Without Redis, a restart forgets the nonces that have been used.
        if signed.time < self._started:
            raise BadSignature("The request was signed before the gateway started.")
        # Redis knows nothing of the nonces that other replicas have accepted while it was down.
        up_since = self._store.up_since if isinstance(self._store, SharedStore) else 0
        if up_since and time.time() - signed.time > time.monotonic() - up_since:
            raise BadSignature("The request was signed before Redis came back. Run the command again.")
        await self._use_nonce(signed.nonce)
        return signed.operator

    async def _use_nonce(self, nonce: str) -> None:
        """Refuses a request for which there is no room, since a forgotten nonce could be used again."""
        if self._seen.get(nonce):
            raise BadSignature("The request has been sent before.")
        if not self._seen.has_room():
            raise BadSignature("The admin API has had too many requests. Try again in a few minutes.")
        self._seen.put(nonce, True, NONCE_SECONDS)
        if isinstance(self._store, SharedStore):
            with suppress(StoreDown):  # Operators need their commands most while Redis is down.
                if not await self._store.use_once("admin-nonces", nonce, NONCE_SECONDS, MAX_NONCES):
                    raise BadSignature("The request has been sent before, or the replicas have had too many.")

    async def _run(self, operator: Operator, name: str, body: bytes, record: Record) -> Response:
        if name not in self._handlers:
            return _refuse(record, 404, "not_found", f"This gateway has no operation {name!r}.")
        operation, handler = self._handlers[name]
        if operation.is_action:
            record.method = ACTION_PREFIX + name
        try:
            asked = msgspec.json.decode(body, type=operation.request)
        except ValueError as error:
            return _refuse(record, 400, "malformed", f"The request is not valid: {error}")
        record.detail = body.decode(errors="replace")[:MAX_DETAIL]
        try:
            return Response(encode(await handler(operator, asked)), media_type="application/json")
        except OperationError as error:
            return _refuse(record, 400, "malformed", *error.lines)
        except ConfigError as error:
            return _refuse(record, 500, "internal", str(error))
        except RpcError as error:
            return _refuse(record, 503, error.reason, error.detail or error.message)
        except Exception:
            log.exception("the operation %r failed unexpectedly", name)
            return _refuse(
                record, 500, "internal", "The gateway failed on this request. Its log has the cause."
            )


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_SIZE:
                raise BadSignature(f"The body is larger than {MAX_BODY_SIZE} bytes.")
    except ClientDisconnect:
        raise BadSignature("The body did not arrive.") from None
    return bytes(body)


def _refuse(record: Record, status: int, outcome: str, *lines: str) -> Response:
    record.decision, record.outcome, record.status = "deny", outcome, status
    record.detail = " ".join(lines)[:MAX_DETAIL]
    return Response(encode({"error": lines}), status, media_type="application/json")
