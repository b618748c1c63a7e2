"""FastMCP's proxy at its fastest: reused clients, cached lists, JSON replies, uvloop and no logs."""

import json
import sys
from contextlib import AsyncExitStack
from typing import Any

import fastmcp
import uvloop
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy
from fastmcp.server.middleware.caching import ResponseCachingMiddleware


async def serve(port: int, era: str, backends: dict[str, Any], hidden: list[str]) -> None:
    fastmcp.settings.check_for_updates = "off"
    async with AsyncExitStack() as stack:
        proxies = {}
        for name, entry in backends.items():
            target = entry.get("url") or StdioTransport(entry["command"], entry["args"])
            client = fastmcp.Client(target, mode="legacy" if era == "legacy" else "auto", cache=True)
            proxies[name] = create_proxy(await stack.enter_async_context(client), dereference_schemas=False)
        if len(proxies) == 1:
            (server,) = proxies.values()
        else:
            server = fastmcp.FastMCP("bench", dereference_schemas=False)
            server.add_middleware(ResponseCachingMiddleware(call_tool_settings={"enabled": False}))
            for name, proxy in proxies.items():
                server.mount(proxy, namespace=name)
        if hidden:
            server.disable(names=set(hidden))
        await server.run_http_async(
            host="127.0.0.1",
            port=port,
            json_response=True,
            show_banner=False,
            log_level="error",
            uvicorn_config={"access_log": False},
        )


uvloop.run(serve(**json.loads(sys.argv[1])))
