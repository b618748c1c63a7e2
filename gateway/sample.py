"""A small stdio server of revision 2026-07-28, for trying the gateway: `python -m gateway.sample`."""

import json
import sys
from datetime import UTC, datetime
from typing import Any

from gateway import __version__

Json = dict[str, Any]

_WELCOME = {"uri": "sample://welcome", "name": "welcome", "mimeType": "text/plain"}
_CACHEABLE = {"ttlMs": 60_000, "cacheScope": "public"}


def _tool(name: str, description: str, **types: str) -> Json:
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties, "required": list(types)},
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    }


_FIXED: dict[str, Json] = {
    "server/discover": {
        "supportedVersions": ["2026-07-28"],
        "capabilities": {"tools": {}, "resources": {}},
        "_meta": {"io.modelcontextprotocol/serverInfo": {"name": "sample", "version": __version__}},
    },
    "tools/list": {
        "tools": [
            _tool("echo", "Returns the text that it is given.", text="string"),
            _tool("add", "Adds two numbers.", a="number", b="number"),
            _tool("now", "Tells the time, in UTC."),
        ]
    },
    "resources/list": {"resources": [_WELCOME]},
    "resources/templates/list": {"resourceTemplates": []},
}


def _result(method: str, params: Json) -> Json:
    if method == "tools/call":
        given = params.get("arguments", {})
        tools = {
            "echo": lambda: given["text"],
            "add": lambda: given["a"] + given["b"],
            "now": lambda: datetime.now(UTC).isoformat(timespec="seconds"),
        }
        return {"content": [{"type": "text", "text": str(tools[params["name"]]())}]}  # type: ignore[no-untyped-call]
    if method == "resources/read" and params["uri"] == _WELCOME["uri"]:
        return {
            "contents": [{"uri": params["uri"], "text": "You reached this through the gateway."}]
        } | _CACHEABLE
    return _FIXED[method] | _CACHEABLE


def main() -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if "id" not in request:
            continue
        reply: Json = {"jsonrpc": "2.0", "id": request["id"]}
        try:
            reply["result"] = _result(request["method"], request.get("params", {})) | {
                "resultType": "complete"
            }
        except (KeyError, TypeError, OverflowError):
            known = request["method"] in ("tools/call", "resources/read")
            reply["error"] = {"code": -32602 if known else -32601, "message": "Not found or not valid"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
