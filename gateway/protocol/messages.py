"""JSON-RPC messages. They stay plain dictionaries, so that fields we do not know pass through."""

from decimal import Decimal
from gc import get_referents
from typing import Any, Literal, TypeAlias

import msgspec

from gateway.protocol.errors import RpcError
from gateway.protocol.large_json import LargeJson, joined
from gateway.protocol.numbers import decimal_count, decode_json

Json: TypeAlias = dict[str, Any]
RequestId: TypeAlias = str | int
ListKind: TypeAlias = Literal["tools", "prompts", "resources"]

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26")

VERSION = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO = "io.modelcontextprotocol/clientInfo"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
TASKS = "io.modelcontextprotocol/tasks"
APPS = "io.modelcontextprotocol/ui"

LISTEN = "subscriptions/listen"
TASK_METHODS = ("tasks/get", "tasks/update", "tasks/cancel")
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
LIST_KINDS: tuple[ListKind, ...] = ("tools", "prompts", "resources")
LIST_CHANGES = {f"notifications/{kind}/list_changed": kind for kind in LIST_KINDS}

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

MAX_DEPTH = 100
_TOO_DEEP = f"it is nested deeper than {MAX_DEPTH} levels"

encode = msgspec.json.Encoder(decimal_format="number", enc_hook=joined).encode
encode_lines = msgspec.json.Encoder(decimal_format="number").encode_lines
canonical = msgspec.json.Encoder(decimal_format="number", order="sorted").encode
"""Equal for values that differ only in the order of their keys. Unlike `==`, it tells true from 1."""


def decode(data: bytes | bytearray, max_depth: int = MAX_DEPTH) -> Any:
    """Parses untrusted JSON. Raises ValueError if it is not JSON, or is nested past `max_depth`.

    A number that a float would round becomes a Decimal, which `encode` writes with the same digits.
    """
    decimals_before = decimal_count.made
    try:
        value = decode_json(data)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if len(data) < 4096 and data.count(b"{") + data.count(b"[") < max_depth:
        return value
    level, may_hold_decimals = [value], decimal_count.made != decimals_before
    for _ in range(max_depth):
        if may_hold_decimals:  # Since Python 3.13, a Decimal refers to its class, and so to all of memory.
            level = [item for item in level if type(item) is not Decimal]
        level = get_referents(*level)  # The members of each list and object, at the speed of C.
        if not level:
            return value
    raise ValueError(_TOO_DEEP)


def as_text(value: Any, indent: int = 0) -> str:
    """JSON for a person to read, on one line unless it is indented. `json.dumps` cannot write a Decimal."""
    return msgspec.json.format(encode(value), indent=indent).decode()


def is_id(value: object) -> bool:
    return type(value) is int or type(value) is str


def object_at(parent: Json, key: str) -> Json:
    """The object under `key`, or an empty one if the peer put anything else there."""
    value = parent.get(key)
    return value if type(value) is dict else {}


def without(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key not in keys}


def request(request_id: RequestId, method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def response(request_id: RequestId | None, result: Json | msgspec.Raw | LargeJson) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def error_response(request_id: RequestId | None, error: RpcError) -> Json:
    if request_id is None:
        return {"jsonrpc": "2.0", "error": error.as_json()}
    return {"jsonrpc": "2.0", "id": request_id, "error": error.as_json()}


def tool_error(text: str) -> Json:
    return {"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": True}
