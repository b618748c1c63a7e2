"""The MCP server behind every contender. It does as little as it can, so that the bridge is the bottleneck.

It imports nothing of the benchmark, since a sandboxed child may read this file alone.
"""

import argparse
import asyncio
import functools
import os
import random
import socket
import sys
import zlib
from typing import Any

import httptools
import msgspec

Json = dict[str, Any]
ERAS = ("modern", "legacy")
SHAPES = ("text", "records")
REPORT_SHAPES = ("prose", "JSON as text", "records")
REPORTS = 64
MODERN, LEGACY = "2026-07-28", "2025-11-25"
EMAIL = "ana.silva@example.com"
encode, decode = msgspec.json.encode, msgspec.json.decode

_INFO = {"name": "bench", "version": "1"}
_WORDS = """
the customer asked for an invoice before Friday and wants delivery moved to their new office while two items
remain on back order Anna Marek Okafor Lindgren refund parcel warehouse approved pending courier damaged
""".split()  # noqa: SIM905
_PARAGRAPH = """## Order {number}

The customer wrote "please ship it by Friday" and asked for the invoice in € (Zürich office, 東京 desk).
\tif (order.total > {number}) {{ log("C:\\orders\\{number}.txt"); }}
Nothing else has changed since the last review, so the remaining items stay as they were agreed. ✅
Questions go to {email}, or see https://example.com/orders/{number}?view=full for the history.

"""


@functools.cache
def document(shape: str, size: int) -> Any:
    """Prose or records that take about `size` bytes as JSON, and never more."""
    parts = []
    while True:
        number = len(parts)
        part: Any = _PARAGRAPH.format(number=number, email=EMAIL)
        if shape == "records":
            part = {"id": number, "name": f'Café "{number}"', "price": number + 0.25, "sold": number % 3 == 0}
            part |= {"tags": ["new", "eu"], "owner": {"email": EMAIL, "team": None}}
        size -= len(encode(part)) + (1 if shape == "records" else -2)
        if size < 2:
            return parts if shape == "records" else "".join(parts)
        parts.append(part)


@functools.cache
def encoded_document(shape: str, size: int) -> msgspec.Raw:
    return msgspec.Raw(encode(document(shape, size)))


@functools.cache
def report(shape: str, number: int) -> tuple[Any, list[str]]:
    """About 8 KB of random notes on 40 orders, and the addresses in them."""
    rng, orders = random.Random(number), []
    for _ in range(40):
        first, last, company = rng.sample(_WORDS, 3)
        orders.append(
            {
                "id": rng.randrange(10**6),
                "placed": f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
                "total": rng.randrange(10**5) / 100,
                "contact": f"{first}.{last}{rng.randint(100, 999)}@{company}.example".lower(),
                "note": " ".join(rng.choices(_WORDS, k=20 if shape == "prose" else 15)),
            }
        )
    addresses = [order["contact"] for order in orders]
    if shape == "prose":
        line = 'Order {id} of {placed} (€{total}): "{note}". Write to {contact} today.\n'
        return "".join(line.format(**order) for order in orders), addresses
    return {"orders": orders} if shape == "records" else encode(orders).decode(), addresses


@functools.cache
def encoded_report(shape: str, number: int) -> msgspec.Raw:
    return msgspec.Raw(encode(report(shape, number)[0]))


def checksum(value: Any) -> int:
    return zlib.crc32(encode(value))


def tool_list(extra: int) -> list[Json]:
    text = {"type": "string"}
    records = {"type": "array", "items": {"type": "object", "properties": {"id": {"type": "integer"}}}}
    tools = {
        "echo": {"path": text, "limit": {"type": "integer"}},
        "fetch": {"shape": text, "size": {"type": "integer"}},
        "store": {"text": text, "records": records},
        "ask": {},
        "report": {"path": text, "shape": text, "number": {"type": "integer"}},
    } | {f"tool_{number}": {"query": text | {"description": "What to look for."}} for number in range(extra)}
    return [
        {
            "name": name,
            "description": f"Runs {name} on the records that the caller may see, and returns what it found.",
            "inputSchema": {"type": "object", "properties": {"tag": text} | properties, "required": ["tag"]},
        }
        for name, properties in tools.items()
    ]


def question(tag: str) -> Json:
    schema = {"type": "object", "properties": {"answer": {"type": "string"}}}
    return {
        "method": "elicitation/create",
        "params": {"mode": "form", "message": tag, "requestedSchema": schema},
    }


def said(*texts: Any) -> Json:
    return {"content": [{"type": "text", "text": text} for text in texts]}


def send(port: int, connections: int, size: int) -> None:
    piece = bytes(min(size, 2**20))
    for _ in range(connections):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            for _ in range(size // len(piece)):
                connection.sendall(piece)


class Server:
    def __init__(self, era: str, extra_tools: int, is_changing: bool = False) -> None:
        self.modern = era == "modern"
        self.tools = msgspec.Raw(encode(tool_list(extra_tools)))
        self.is_changing = is_changing

    def answer(self, body: bytes) -> bytes:
        """Empty for a notification."""
        message = decode(body)
        if "id" not in message:
            return b""
        id, method, params = message["id"], message.get("method"), message.get("params", {})
        if method is None:  # The answer to a question, whose id holds that of the call.
            id, result = decode(id), said(message["result"]["content"]["answer"])
        elif method != "tools/call":
            result = self.describe(method, params)
        elif params["name"] == "ask" and not self.modern:
            return encode(
                {"jsonrpc": "2.0", "id": encode(id).decode()} | question(params["arguments"]["tag"])
            )
        elif params["arguments"].get("as") == "error":
            return self.log_and_fail(id, params["arguments"])
        else:
            result = self.call(params)
        if result is None:
            return encode(
                {"jsonrpc": "2.0", "id": id, "error": {"code": -32601, "message": "No such method"}}
            )
        if self.modern:
            result.setdefault("resultType", "complete")
        return encode({"jsonrpc": "2.0", "id": id, "result": result})

    def log_and_fail(self, id: object, arguments: Json) -> bytes:
        """Two lines, for stdio."""
        value = encoded_document(arguments["shape"], arguments["size"])
        log = {"method": "notifications/message", "params": {"level": "error", "data": value}}
        failure = {"id": id, "error": {"code": 1, "message": arguments["tag"], "data": value}}
        return b"\n".join(encode({"jsonrpc": "2.0"} | each) for each in (log, failure))

    def describe(self, method: str, params: Json) -> Json | None:
        cacheable = {"ttlMs": 3_600_000, "cacheScope": "public"} if self.modern else {}
        offer = {"capabilities": {"tools": {}}}
        if method == "tools/list" and self.is_changing:
            changed = bytes(self.tools).replace(b'"Runs ', b'"Runs (%d) ' % random.randrange(10**9))
            return {"tools": msgspec.Raw(changed), "ttlMs": 0, "cacheScope": "public"}
        if method == "tools/list":
            return {"tools": self.tools} | cacheable
        if method == "server/discover" and self.modern:
            meta = {"io.modelcontextprotocol/serverInfo": _INFO}
            return offer | {"supportedVersions": [MODERN], "_meta": meta} | cacheable
        if method == "initialize" and not self.modern:
            return offer | {"protocolVersion": LEGACY, "serverInfo": _INFO}
        return {} if method == "ping" else None

    def call(self, params: Json) -> Json:
        name, arguments = params["name"], params["arguments"]
        tag = arguments["tag"]
        if name == "fetch":
            value = encoded_document(arguments["shape"], arguments["size"])
            if arguments.get("as") == "question":
                asked = question(tag)
                asked["params"]["records"] = value
                return {"resultType": "input_required", "inputRequests": {"only": asked}}
            if arguments["shape"] == "text":
                return said(tag, value)
            return said(tag) | {"structuredContent": {"records": value}}
        if name == "report":
            value = encoded_report(arguments["shape"], arguments["number"])
            is_text = arguments["shape"] != "records"
            return said(tag, value) if is_text else said(tag) | {"structuredContent": value}
        if "lines" in arguments:
            sys.stdout.buffer.write(b"working {0}\n" * arguments["lines"])
            sys.stderr.buffer.write(b"working\n" * arguments["lines"])
        if "connections" in arguments:
            send(arguments["port"], arguments["connections"], arguments["bytes"])
        if name == "store":
            return said(tag, str(checksum(arguments.get("text") or arguments["records"])))
        if name == "ask" and "inputResponses" in params:
            return said(params["inputResponses"]["only"]["content"]["answer"])
        if name == "ask":
            return {"resultType": "input_required", "inputRequests": {"only": question(tag)}}
        return said(tag, str(os.getpid())) if "pid" in arguments else said(tag)


def serve_stdio(server: Server) -> None:
    pending = bytearray()
    while chunk := os.read(0, 2**18):
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            sys.stdout.buffer.writelines(reply + b"\n" for line in lines if (reply := server.answer(line)))
            sys.stdout.buffer.flush()


class Http(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self.server = server
        self.parser = httptools.HttpRequestParser(self)
        self.chunks: list[bytes] = []

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        status, reply = b"405 Method Not Allowed", b""
        if self.parser.get_method() == b"POST":
            reply = self.server.answer(b"".join(self.chunks))
            status = b"200 OK" if reply else b"202 Accepted"
        self.chunks.clear()
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.transport.writelines((head % (status, len(reply)), reply))


async def serve_http(server: Server, port: int) -> None:
    listener = await asyncio.get_running_loop().create_server(lambda: Http(server), "127.0.0.1", port)
    await listener.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("era", choices=ERAS)
    parser.add_argument("--cores", type=int, nargs="+", required=True)
    parser.add_argument("--port", type=int)
    parser.add_argument("--extra-tools", type=int, default=0)
    parser.add_argument("--changing", action="store_true")
    parser.add_argument("--nice", type=int, default=0)
    options = parser.parse_args()
    os.sched_setaffinity(0, options.cores)  # A child would otherwise share its bridge's core.
    os.nice(options.nice)
    server = Server(options.era, options.extra_tools, options.changing)
    if options.port:
        import uvloop

        uvloop.run(serve_http(server, options.port))
    else:
        serve_stdio(server)


if __name__ == "__main__":
    main()
