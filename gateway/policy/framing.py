"""Labels a backend's text as outside content."""

from gateway.protocol.messages import Json


def frame_text(text: str, backend: str) -> str:
    return f'<untrusted-content from="{backend}">\n{text.replace("<", "&lt;")}\n</untrusted-content>'


def frame_untrusted(result: Json, backend: str) -> Json:
    if type(result.get("content")) is not list:
        return result
    return result | {
        "content": [
            block | {"text": frame_text(block["text"], backend)} if "text" in block else block
            for block in result["content"]
        ]
    }
