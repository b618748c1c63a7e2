"""An MCP client of either era on one raw connection, cheap enough to saturate a bridge from one core."""

import asyncio
import itertools
from typing import Any

import httptools
import msgspec

from benchmarks.backend import LEGACY, MODERN, Json, decode, encode

_INFO = {"name": "bench", "version": "1"}
_CAPABILITIES: Json = {"elicitation": {"form": {}}}
_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientCapabilities": _CAPABILITIES,
    "io.modelcontextprotocol/clientInfo": _INFO,
}
_ids = itertools.count(1)


class Failure(Exception):
    """A reply that is wrong or missing, or a process that does not run. It fails the row."""


class OverLimit(Failure):
    """A well-formed 429."""


class ToolError(Failure):
    """A result with `isError`."""


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Failure(f"expected {wanted!r:.200}, got {got!r:.400}")


class Connection(asyncio.Protocol):
    """One HTTP exchange at a time."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.headers: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []
        self.status, self.ended = 0, True
        self.news = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.news.set()

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)
        self.news.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.ended = True
        if not self.parser.should_keep_alive():
            self.transport.close()

    def send(self, head: str, body: bytes) -> None:
        self.headers, self.chunks, self.status, self.ended = {}, [], 0, False
        self.transport.writelines((f"{head}content-length: {len(body)}\r\n\r\n".encode(), body))

    async def wait(self, events: int | None = None) -> None:
        """For the response's end, or for its head and that many events."""
        while not self.ended and (events is None or not self.status or len(self.messages()) < events):
            if self.transport.is_closing():
                raise Failure("the connection was closed before the reply ended")
            self.news.clear()
            await self.news.wait()

    def messages(self) -> list[Json]:
        body = b"".join(self.chunks)
        try:
            if not self.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
                return [decode(body)] if body else []
            lines = body.split(b"\n")[:-1]
            return [decode(line[5:]) for line in lines if line.startswith(b"data:") and len(line) > 7]
        except msgspec.DecodeError:
            raise Failure(f"HTTP {self.status} is not JSON: {body[:200]!r}") from None


class Client:
    def __init__(self, port: int, era: str, token: str, session: str = "", path: str = "/mcp") -> None:
        self.port, self.era, self.token, self.session, self.path = port, era, token, session, path
        self.connection: Connection | None = None

    async def connect(self) -> Connection:
        if not self.connection or self.connection.transport.is_closing():
            loop = asyncio.get_running_loop()
            _, self.connection = await loop.create_connection(Connection, "127.0.0.1", self.port)
        return self.connection

    @property
    def is_waiting(self) -> bool:
        """Whether a response is still open."""
        return bool(self.connection and not (self.connection.ended or self.connection.transport.is_closing()))

    def close(self) -> None:
        """The connection alone: the session lives on."""
        if self.connection:
            self.connection.transport.abort()

    async def send(self, message: Json | None, verb: str = "POST") -> Connection:
        head = (
            f"{verb} {self.path} HTTP/1.1\r\nhost: 127.0.0.1:{self.port}\r\n"
            f"authorization: Bearer {self.token}\r\n"
            "content-type: application/json\r\naccept: application/json, text/event-stream\r\n"
            f"mcp-protocol-version: {MODERN if self.era == 'modern' else LEGACY}\r\n"
        )
        if self.session:
            head += f"mcp-session-id: {self.session}\r\n"
        if self.era == "modern" and message:
            params = message["params"]
            params["_meta"] = params["_meta"] | _META if "_meta" in params else _META
            head += f"mcp-method: {message['method']}\r\n"
            if "name" in params:
                head += f"mcp-name: {params['name']}\r\n"
        connection = await self.connect()
        connection.send(head, encode({"jsonrpc": "2.0", **message}) if message else b"")
        return connection

    async def begin(self, method: str, params: Json) -> Connection:
        self.id = next(_ids)
        return await self.send({"id": self.id, "method": method, "params": params})

    async def result(self, connection: Connection) -> Json:
        await connection.wait()
        reply = (connection.messages() or [{}])[-1]
        if connection.status == 429 and b"retry-after" in connection.headers:
            expect(reply.get("id") or self.id, self.id)  # It may come before the body has been read.
            raise OverLimit(f"HTTP 429: {reply!r:.400}")
        if connection.status != 200 or "result" not in reply:
            raise Failure(f"HTTP {connection.status}: {reply!r:.400}")
        expect(reply.get("id"), self.id)
        if reply["result"].get("isError"):
            raise ToolError(f"{reply['result']!r:.400}")
        return reply["result"]

    async def rpc(self, method: str, params: Json) -> Json:
        return await self.result(await self.begin(method, params))

    async def call(self, name: str, **arguments: Any) -> Json:
        return await self.rpc("tools/call", {"name": name, "arguments": arguments})

    async def tell(self, message: Json) -> None:
        """A notification, or an answer to a question."""
        connection = await self.send(message)
        await connection.wait()
        expect(connection.status, 202)

    async def greet(self) -> None:
        """Opens a new session, in the era that has them."""
        if self.era == "legacy":
            self.session = ""
            params = {"protocolVersion": LEGACY, "capabilities": _CAPABILITIES, "clientInfo": _INFO}
            connection = await self.begin("initialize", params)
            expect((await self.result(connection)).get("protocolVersion"), LEGACY)
            self.session = connection.headers.get(b"mcp-session-id", b"").decode()
            await self.tell({"method": "notifications/initialized"})

    async def listen(self) -> None:
        """Opens the stream for notifications, which takes up this client's connection."""
        if self.era == "modern":
            stream = await self.begin("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        else:
            stream = await self.send(None, "GET")
        await stream.wait(events=1 if self.era == "modern" else 0)
        expect((stream.status, stream.ended), (200, False))
