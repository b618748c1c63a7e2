"""Where a result keeps its text and its binaries."""

from collections.abc import Callable
from typing import Any

import msgspec

from gateway.protocol.messages import Json, decode, encode, object_at

_LISTS = ("content", "contents", "messages")


def texts_of(result: Json) -> list[str]:
    """The texts of a tool's, resource's or prompt's result, in reading order."""
    lists = (result[key] for key in _LISTS if type(result.get(key)) is list)
    return [text for entries in lists for entry in entries if (text := text_of(entry)) is not None]


def text_of(entry: Any) -> str | None:
    """An entry is a block, a resource's contents, or a prompt's message."""
    while type(entry) is dict and entry:
        if type(text := entry.get("text")) is str:
            return text
        entry = object_at(entry, _inner(entry))
    return None


def with_text(entry: Json, text: str) -> Json:
    if type(entry.get("text")) is str:
        return entry | {"text": text}
    return entry | {_inner(entry): with_text(entry[_inner(entry)], text)}


def _inner(entry: Json) -> str:
    return "resource" if "resource" in entry else "content"


def map_texts(result: Json, change: Callable[[Json, str], Json | None]) -> Json:
    """A copy in which `change` has replaced, or with None taken out, each entry that has a text."""
    copy = dict(result)
    for key in _LISTS:
        if type(result.get(key)) is list:
            copy[key] = entries = []
            for entry in result[key]:
                text = text_of(entry)
                if text is None:
                    entries.append(entry)
                elif (changed := change(entry, text)) is not None:
                    entries.append(changed)
    return copy


def with_note(result: Json, note: str) -> Json:
    """A tool's result with one more block of text."""
    blocks = result.get("content")
    if type(blocks) is not list:
        blocks = []
    return result | {"content": [*blocks, {"type": "text", "text": note}]}


def with_parsed_structure(result: Json) -> Json:
    """Parses the members of `structuredContent` if redaction has left them as JSON text."""
    structured = result.get("structuredContent")
    if type(structured) is dict and msgspec.Raw in map(type, structured.values()):
        return result | {"structuredContent": decode(encode(structured))}
    return result


def holds_base64(parent: Json, key: object) -> bool:
    """Whether the key is one under which MCP puts a resource's, an image's or a sound's bytes."""
    return key == "blob" or (key == "data" and "mimeType" in parent)
