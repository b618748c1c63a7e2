"""Reads a large request without parsing its bulk on the event loop.

A tool's arguments stay as the client wrote them until a worker checks them. Any other bulk, such as a huge
value in `_meta`, is parsed in a worker, and comes back as encoded JSON that the gateway only passes on.
"""

from gc import get_referents
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from gateway.protocol.errors import INVALID_REQUEST, PARSE_ERROR, Refusal, malformed
from gateway.protocol.large_json import LargeJson, encode_in_pieces
from gateway.protocol.messages import MAX_DEPTH, Json, decode, encode, object_at
from gateway.workers.jobs import LARGE, Payload
from gateway.workers.unparsed import Unparsed

MAX_OTHER_VALUES = 50_000
"""The values of a request besides its tool's arguments and what is only passed on."""
_READ_BY_THE_GATEWAY = {"name", "uri", "arguments", "_meta", "inputResponses", "ref", "argument", "context"}
_READ_BY_THE_GATEWAY |= {"notifications", "capabilities", "clientInfo"}
_SHORT_ARGUMENTS = 1024
"""Those of up to this many bytes stay parsed, since the gateway's own tools read theirs on the event loop."""
_RECOGNIZABLE = 256
"""So many bytes usually show where in a text a long string begins."""
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


class UnparsedArguments(Unparsed):
    """A tool's arguments as the client wrote them. It cannot be encoded, so they are never sent unchecked."""

    def _parse(self, json: bytes) -> Json:
        return parse_arguments(json)


class CheckedText(NamedTuple):
    """Checked arguments as JSON, in the form in which a job returns them.

    They are encoded afresh, apart from a long string that no check has changed, such as a file's content. A
    string that has been parsed can be read in only one way, and encoding it takes longer than all its checks.
    So its place in the client's text is given instead.
    """

    before: Raw
    long_string: slice = slice(0)
    after: Raw = Raw(b"")

    @classmethod
    def of(cls, checked: Json, given: Json, source: UnparsedArguments) -> "CheckedText":
        """`given` is what `source` was parsed to."""
        for name, value in checked.items():
            if type(value) is str and len(value) > max(LARGE, len(source) // 4) and value is given.get(name):
                text = bytes(source.json)
                # Of two members with one name, this takes the last, as parsing did.
                written = memoryview(_decode_members(text)[name])
                start = text.find(written[:_RECOGNIZABLE])
                if text.startswith(written, start):
                    before, _, after = encode_in_pieces(checked | {name: LargeJson(written)})
                    return cls(Raw(before), slice(start, start + len(written)), Raw(after))
                break
        return cls(Raw(encode(checked)))

    def joined(self, source: UnparsedArguments) -> Raw:
        if not self.after:
            return self.before
        return Raw(b"".join((self.before, memoryview(source.json)[self.long_string], self.after)))


class _Parameters(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, rename="camel"):
    """The usual parameters of a call. A `Raw` field is skipped over, which is quick whatever it holds."""

    name: str
    arguments: Raw
    meta: Raw = msgspec.field(default=Raw(), name="_meta")
    request_state: Raw = Raw()
    input_responses: Raw = Raw()


class _ToolCall(msgspec.Struct, forbid_unknown_fields=True):
    """The usual form of a request that calls a tool."""

    jsonrpc: str
    id: int | str
    method: str
    params: _Parameters


_decode_call = msgspec.json.Decoder(_ToolCall).decode


def parse_body(body: Payload, max_depth: int = MAX_DEPTH) -> Any:
    try:
        return decode(body, max_depth)
    except ValueError as error:
        raise malformed(f"The body is not acceptable JSON: {error}", PARSE_ERROR) from None


def parse_arguments(json: Payload) -> Json:
    """They are two levels down in their request, and those count towards the bound on nesting."""
    arguments: Json = parse_body(json, MAX_DEPTH - 2)
    return arguments


def split_tool_call(body: Payload) -> Json | None:
    """Returns the request with its arguments unparsed, if they are all that makes it large."""
    try:
        call = _decode_call(body)
    except (ValueError, RecursionError):
        return None
    arguments = memoryview(call.params.arguments)
    if call.method != "tools/call" or len(body) - len(arguments) > LARGE or arguments[0] != ord("{"):
        return None
    call.params.arguments = Raw(b"{}")
    message: Json = parse_body(encode(call))
    message["params"]["arguments"] = UnparsedArguments(arguments)
    return message


def outline_request(request: Unparsed) -> Any:
    """A worker's job. It returns any request, or batch, in a form that has few values."""
    body = bytes(request.json)
    if message := split_tool_call(body):
        return message
    parsed = parse_body(body)
    for message in parsed if type(parsed) is list else [parsed]:
        if type(message) is dict:
            _encode_bulk(message.get("method"), object_at(message, "params"))
    level, count = [parsed], 0
    while level and count <= MAX_OTHER_VALUES:
        count += len(level)
        level = get_referents(*(item for item in level if type(item) in (dict, list)))
    if count > MAX_OTHER_VALUES:
        text = f"Apart from a tool's arguments, a request may hold {MAX_OTHER_VALUES} values."
        raise Refusal("request_size", text, code=INVALID_REQUEST, status=413)
    return parsed


def _encode_bulk(method: object, params: Json) -> None:
    if method == "tools/call" and type(params.get("arguments")) is dict:
        text = encode(params["arguments"])
        if len(text) > _SHORT_ARGUMENTS:
            params["arguments"] = UnparsedArguments(text)
    meta = object_at(params, "_meta")
    passed_on = [(params, key) for key in params.keys() - _READ_BY_THE_GATEWAY]
    passed_on += [(meta, key) for key in meta if not key.startswith("io.modelcontextprotocol/")]
    for parent, key in passed_on:
        if type(parent[key]) in (dict, list):
            parent[key] = Raw(encode(parent[key]))
