"""Requests of the stateless revision. It is the pipeline's own dialect, so they need only be checked."""

from gateway.clients.envelope import ClientMessage
from gateway.clients.exchange import HttpExchange, response_to
from gateway.pipeline.pipeline import Pipeline
from gateway.pipeline.request import Cancelled, ClientChannel, Handler
from gateway.protocol import errors, messages
from gateway.protocol.errors import Refusal, RpcError, malformed, missing_capability
from gateway.protocol.identity import with_server_info
from gateway.protocol.messages import LEGACY, LISTEN, LOG_LEVELS, MODERN, Json, object_at, without
from gateway.protocol.mirrors import NAME_FIELDS, from_header
from gateway.protocol.questions import ENDED
from gateway.web.reply import Reply


class ModernChannel(ClientChannel):
    """A stateless client, which declares its capabilities with each request."""

    __slots__ = ("_headers", "_reply", "capabilities", "lacked", "log_level", "shape")

    def __init__(
        self, reply: Reply, headers: dict[bytes, bytes], capabilities: Json, log_level: str | None
    ) -> None:
        self._reply = reply
        self._headers = headers
        self.capabilities = capabilities
        self.log_level = log_level
        self.shape = with_server_info
        self.lacked: Json | None = None
        """The capabilities for want of which a backend's question was turned down."""

    def notify(self, message: Json) -> bool:
        return self._reply.notify(message)

    def check_headers(self, values: dict[str, str | None]) -> None:
        for header, value in values.items():
            raw = self._headers.get(header.lower().encode())
            sent = from_header(raw)
            # A client may write the integer 42 as "42.0".
            whole, _, fraction = (sent or "").partition(".")
            is_same_number = whole == value and whole.lstrip("-").isdigit() and set(fraction) == {"0"}
            if (raw is None) != (value is None) or (sent != value and not is_same_number):
                raise _mismatch(header)

    def question_withdrawn(self, key: str) -> None:
        """The client has had its reply with the question in it, so it can no longer be told."""

    def question_unanswerable(self, capabilities: Json) -> None:
        self.lacked = (self.lacked or {}) | capabilities


class ModernClientAdapter:
    """Serves clients of the stateless revision."""

    def __init__(self, pipeline: Pipeline, handlers: dict[str, Handler]) -> None:
        self._pipeline = pipeline
        self._handlers = handlers

    async def post(self, exchange: HttpExchange, message: ClientMessage) -> None:
        reply = exchange.reply
        exchange.audit.record.protocol = MODERN
        if not message.method:
            raise malformed("This revision has no responses from the client.")
        if message.id is None:
            await reply.finish(202)
            return
        channel = _checked_channel(exchange, message)
        request = exchange.request(message, channel, is_stream=message.method == LISTEN)
        if request.is_stream and not reply.can_stream:
            text = "A subscription needs Accept: text/event-stream."
            raise Refusal("accept", text, code=errors.INVALID_REQUEST, status=406)
        # In this revision, to disconnect is to cancel.
        if reply.connection.is_closing():
            raise Cancelled
        reply.connection.on_lost = exchange.control.cancel
        reply.stream_if_slow(exchange.wait_until_backend_has_started)
        # If a backend fails after its question was turned down, the missing capability is the likely cause.
        try:
            result = await self._pipeline.serve(request, self._handlers.get(message.method))
        except RpcError as error:
            if channel.lacked and error.reason == "backend_error":
                raise missing_capability(channel.lacked) from None
            raise
        if channel.lacked and exchange.audit.record.outcome == "tool_error":
            raise missing_capability(channel.lacked)
        if isinstance(result, dict) and result.get("resultType") == "input_required":
            _drop_legacy_fields(result)
        await reply.finish(200, response_to(request, result))


def _drop_legacy_fields(asking: Json) -> None:
    """A legacy backend's questions carry these for the sake of legacy clients."""
    asking.pop(ENDED, None)
    for question in asking.get("inputRequests", {}).values():
        question["params"] = without(question["params"], "elicitationId")


def _checked_channel(exchange: HttpExchange, message: ClientMessage) -> ModernChannel:
    """Checks that the headers agree with the body, and takes the protocol's own fields out of `_meta`."""
    headers, meta = exchange.headers, object_at(message.params, "_meta")
    version, capabilities = meta.pop(messages.VERSION, None), meta.pop(messages.CAPABILITIES, None)
    if type(version) is not str or type(capabilities) is not dict:
        raise malformed(
            f"`_meta` must hold {messages.VERSION} and {messages.CAPABILITIES}.", errors.INVALID_PARAMS
        )
    if headers.get(b"mcp-protocol-version") != version.encode():
        raise _mismatch("MCP-Protocol-Version")
    if version != MODERN:
        raise unsupported_version(version)
    if headers.get(b"mcp-method") != message.method.encode():
        raise _mismatch("Mcp-Method")
    if message.method in NAME_FIELDS:
        name = message.params.get(NAME_FIELDS[message.method])
        if isinstance(name, str) and from_header(headers.get(b"mcp-name")) != name:
            raise _mismatch("Mcp-Name")
    meta.pop(messages.CLIENT_INFO, None)
    log_level = meta.pop(messages.LOG_LEVEL, None)
    if log_level is not None and log_level not in LOG_LEVELS:
        raise malformed(f"{messages.LOG_LEVEL} is not a log level.", errors.INVALID_PARAMS)
    return ModernChannel(exchange.reply, headers, capabilities, log_level)


def _mismatch(header: str) -> Refusal:
    message = f"The header {header} is missing or does not match the body."
    return Refusal("header_mismatch", message, code=errors.HEADER_MISMATCH, status=400)


def unsupported_version(version: str) -> Refusal:
    data = {"supported": [MODERN, *LEGACY], "requested": version[:64]}
    return Refusal(
        "version", "Unsupported protocol version", code=errors.UNSUPPORTED_VERSION, status=400, data=data
    )
