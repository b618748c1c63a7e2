"""Adds a bearer token to each request, for the conformance suite, which sends none."""

import asyncio
import contextlib
import itertools
from urllib.parse import urlsplit


class Relay:
    """Passes bytes on as they are, since the suite tests how odd headers are treated.

    It listens before it has anywhere to send to, so that a gateway's config can name its origin.
    """

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.origin = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = f"{self.origin}/mcp"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    def send_to(self, *urls, token):
        """Each request goes to the next of `urls` in turn."""
        self._upstreams = itertools.cycle(map(urlsplit, urls))
        # With one request a connection, there is no need to find where a body ends.
        self._added = f"Authorization: Bearer {token}\r\nConnection: close\r\n\r\n".encode()

    async def _relay(self, from_client, to_client):
        with contextlib.closing(to_client), contextlib.suppress(asyncio.IncompleteReadError):
            head = (await from_client.readuntil(b"\r\n\r\n")).splitlines(keepends=True)[:-1]
            upstream = next(self._upstreams)
            from_server, to_server = await asyncio.open_connection(upstream.hostname, upstream.port)
            to_server.writelines(line for line in head if not line.lower().startswith(b"connection:"))
            to_server.write(self._added)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
