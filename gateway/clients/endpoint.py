"""The MCP endpoint. It uses its connection directly, since a framework would slow each call."""

from collections.abc import Awaitable
from typing import Any

from gateway.auth.tokens.authenticator import Authenticator
from gateway.base.batching import batching, next_turn
from gateway.base.principal import Principal
from gateway.clients.envelope import ClientMessage, read_id, read_message
from gateway.clients.exchange import HttpExchange
from gateway.clients.legacy.adapter import SESSION_HEADER, LegacyClientAdapter
from gateway.clients.modern import ModernClientAdapter
from gateway.pipeline.pipeline import Pipeline
from gateway.pipeline.request import RequestControl
from gateway.policy.endpoints import REMOVED
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import INVALID_REQUEST, Refusal
from gateway.protocol.messages import LEGACY, VERSION, object_at
from gateway.telemetry.auditor import Auditor
from gateway.web.bodies import BodyReader
from gateway.web.browsers import is_browser, page_for_people
from gateway.web.connection import HttpConnection
from gateway.web.cors import cors_headers, preflight_headers
from gateway.web.reply import Reply

_LEGACY_VERSIONS = tuple(version.encode() for version in LEGACY)


class McpEndpoint:
    """Checks the origin and the token of each request, and gives it to the adapter of its era."""

    def __init__(
        self,
        config: LiveConfig,
        authenticator: Authenticator,
        auditor: Auditor,
        pipeline: Pipeline,
        modern: ModernClientAdapter,
        legacy: LegacyClientAdapter,
        bodies: BodyReader,
    ) -> None:
        self._config = config
        self._authenticator = authenticator
        self._auditor = auditor
        self._pipeline = pipeline
        self._modern = modern
        self._legacy = legacy
        self._bodies = bodies

    async def serve(
        self, connection: HttpConnection, method: str, headers: dict[bytes, bytes], endpoint: str = ""
    ) -> None:
        """`endpoint` is the name of the one that was called, or empty at the gateway's `url`."""
        settings = self._config.settings
        audit, control = self._auditor.open(connection.address), RequestControl()
        reply = Reply(connection, headers.get(b"accept", b""), settings.server.keep_alive)
        audit.record.endpoint = endpoint
        try:
            if method != "POST":
                audit.record.method = method
            if b"origin" in headers:
                reply.headers += cors_headers(settings, headers[b"origin"])
            if method == "OPTIONS":
                reply.headers += preflight_headers(headers.get(b"access-control-request-headers", b""))
                await reply.finish(204)
            elif method == "GET" and is_browser(headers):
                reply.headers.append((b"location", page_for_people(settings.url, endpoint).encode()))
                await reply.finish(303)
            else:
                authorization = headers.get(b"authorization")
                caller = await self._authenticator.authenticate(authorization, endpoint)
                audit.identify(caller)
                if endpoint:
                    self._check_admitted(caller)
                limits = self._config.limits_for(caller)
                exchange = HttpExchange(caller, limits, audit, authorization, "", headers, reply, control)
                if method == "POST":
                    body = await self._bodies.read(exchange, headers, connection)
                    if batching.is_on:
                        await next_turn()
                    await self._post(exchange, body)
                else:
                    await self._other(exchange, method)
            audit.succeed()
        except Exception as raised:
            await reply.fail(audit.fail(raised))
        finally:
            if not reply.is_closed:
                reply.close()
            audit.record.status, audit.record.response_bytes = reply.status or 500, reply.size
            self._pipeline.release(control)
            self._auditor.close(audit)

    def _check_admitted(self, caller: Principal) -> None:
        refusal = self._config.endpoints.get(caller.endpoint, REMOVED).refusal(caller)
        if refusal is None:
            return
        resource = self._authenticator.resource
        if refusal.missing_scopes:
            raise resource.insufficient_scope(caller, refusal.missing_scopes)
        raise resource.not_admitted(
            caller,
            "This caller may not use this endpoint. Ask the gateway's operator for access, or use its main "
            "URL.",
            refusal.why,
        )

    def _post(self, exchange: HttpExchange, body: Any) -> Awaitable[None]:
        if type(body) is list:
            return self._legacy.post_batch(exchange, body)
        request_id = exchange.reply.request_id = read_id(body)
        message = read_message(body, request_id, exchange.audit.record)
        adapter = self._modern if _is_modern(message, exchange.headers) else self._legacy
        return adapter.post(exchange, message)

    async def _other(self, exchange: HttpExchange, method: str) -> None:
        headers = exchange.headers
        is_legacy = SESSION_HEADER in headers or headers.get(b"mcp-protocol-version") in _LEGACY_VERSIONS
        if is_legacy and method == "GET":
            await self._legacy.get(exchange)
        elif is_legacy and method == "DELETE":
            await self._legacy.delete(exchange)
        else:
            message = "Use POST. GET and DELETE need a session."
            raise Refusal("http_method", message, code=INVALID_REQUEST, status=405, headers={"Allow": "POST"})


def _is_modern(message: ClientMessage, headers: dict[bytes, bytes]) -> bool:
    """A request that mixes the eras goes to the adapter that can best say what is wrong with it."""
    version = headers.get(b"mcp-protocol-version")
    header_is_legacy = version is None or version in _LEGACY_VERSIONS  # 2025-03-26 sends no such header.
    if SESSION_HEADER in headers and header_is_legacy:
        return False
    if VERSION in object_at(message.params, "_meta"):
        return True
    if SESSION_HEADER in headers or message.method == "initialize":
        return False
    return not header_is_legacy
