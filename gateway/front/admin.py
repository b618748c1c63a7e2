"""The admin port: metrics and health. Nothing on it changes anything."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from gateway.front.body import Receive
from gateway.front.reply import Send, respond

_TEXT = [(b"content-type", b"text/plain; charset=utf-8")]


class Admin:
    def __init__(self, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        path = scope["path"]
        if scope["method"] not in ("GET", "HEAD"):
            await respond(send, 405, [(b"allow", b"GET, HEAD")])
        elif path == "/metrics":
            await respond(
                send, 200, [(b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode())], generate_latest()
            )
        elif path == "/healthz" or (path == "/readyz" and self._is_ready()):
            await respond(send, 200, _TEXT, b"ok\n")
        elif path == "/readyz":
            await respond(send, 503, _TEXT, b"not ready\n")
        else:
            await respond(send, 404, _TEXT, b"not found\n")
