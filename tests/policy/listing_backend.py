"""A stdio backend that lists what `offer` in its folder says, and appends each call to `log`."""

import json
import sys
from pathlib import Path

LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}


def answer(method, params):
    offer = json.loads(Path(sys.argv[1], "offer").read_text())
    if method == "initialize":
        return {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}, "prompts": {}, "resources": {}, "completions": {}},
            "serverInfo": {"name": "listing", "version": "1"},
            "instructions": offer.get("instructions", ""),
        }
    if method in LISTS:
        return {LISTS[method]: offer.get(LISTS[method], [])}
    result = {
        "tools/call": {"content": [{"type": "text", "text": "done"}]},
        "prompts/get": {"messages": []},
        "resources/read": {"contents": [{"uri": params.get("uri"), "text": "read"}]},
        "completion/complete": {"completion": {"values": ["a value"]}},
    }.get(method)
    if result:
        with open(Path(sys.argv[1], "log"), "a") as log:
            print(json.dumps(params), file=log)
    return result


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        result = answer(message["method"], message.get("params") or {})
        body = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **body}), flush=True)
