"""Keeps a YAML document valid when a mark lands in a value that has no quotes.

YAML reads a bracket as the start of a list, so `owner: [redacted:email] (work)` does not parse. Such a value
is put in quotes. Much ordinary text is valid YAML too, so nothing is quoted unless it would fail to parse.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator

import yaml

from gateway.output.redaction.escapes import CheckTime, Edit

MAX_YAML_SIZE = 2**20
MAX_YAML_DEPTH = 100
"""A larger or deeper text gets plain marks, since parsing it would take too long."""

_FIRST_LINE = re.compile(rb"""(?:\xef\xbb\xbf)?\s*+(?:#|---|%YAML|- |(?:"[^"\n]*+"|[^\s:]++):\s)""")
_BEFORE_A_VALUE = re.compile(rb"(?:^|[:?,-] |[&!]\S+ ) *\Z")
_TAG = re.compile(rb"!(?<![^\s\[{,]!)[!<\w]")
_END_OF_LINE = re.compile(rb" *(?:[\r\n]|\Z| #)")
_INDENTED_LINE = re.compile(rb"(?> *+\r?\n)++( ++)(?:(- )|(?![^\n]*?:\s)[^\s#])")  # One that holds no key.
# One that is not plainly closed soon after, on the same line.
_OPEN_BRACKET = re.compile(rb"""[\[{](?![^\[\]{}'"#!\n]{0,256}+[\]}])""")
_CLOSING_BRACKET = re.compile(rb"[^\[\]{}\n]{0,256}+[\]}]")
_ANCHORS_AND_TAGS = re.compile(rb"(?>(?:(?P<tag>!\S*+)|&\S*+)\s++(?>#.*+\s++)*+)*")
_TAGS_THAT_FIT_NO_MARK = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp", "binary")}
_COLON = re.compile(rb" *:")
# The parser counts characters. In a text of ASCII alone, those are positions in the bytes too.
_AS_ASCII = bytes(range(128)) + b"x" * 128


def starts_like_yaml(text: bytes) -> bool:
    return len(text) <= MAX_YAML_SIZE and 0x0A in text and _FIRST_LINE.match(text) is not None


def with_yaml_quotes(text: bytes, edits: list[Edit], check_time: CheckTime) -> list[Edit]:
    """Adds the edits that put in the quotes. `edits` are in order, and so is the result."""
    if not _may_break(text, edits):
        return edits
    try:
        quotes = list(_quotes(text, edits, check_time))
    except yaml.YAMLError:
        return edits
    return sorted(edits + quotes, key=lambda edit: edit[:2])


def _may_break(text: bytes, edits: list[Edit]) -> bool:
    """A quick test, which spares most texts the parser."""
    if _TAG.search(text):
        return True
    has_brackets = b"[" in text or b"{" in text
    if has_brackets and _OPEN_BRACKET.search(text):
        return True
    for start, end, _ in edits:
        if has_brackets and _CLOSING_BRACKET.match(text, end):
            return True
        if not _ends_value(text, end):
            before = text[max(start - 64, 0) : start].rpartition(b"\n")[2]
            if _BEFORE_A_VALUE.search(before):
                return True
    return False


def _ends_value(text: bytes, end: int) -> bool:
    """Whether nothing follows on this line, and the value is not folded onto the next."""
    if text[end : end + 1] != b"\n" and not _END_OF_LINE.match(text, end):
        return False
    following = _INDENTED_LINE.match(text, end)
    if following is None:
        return True
    indent, dash = following.groups()
    # A dash begins the next item of a list, unless it is indented further than this line.
    return bool(dash) and text.startswith(indent, text.rfind(b"\n", 0, end) + 1)


def _quotes(text: bytes, edits: list[Edit], check_time: CheckTime) -> Iterator[Edit]:
    key_numbers: dict[bytes, int] = {}
    for scalar, is_in_brackets in _scalars(text, check_time):
        assert scalar.start_mark and scalar.end_mark
        first, end = scalar.start_mark.index, scalar.end_mark.index
        inside = edits[bisect_left(edits, (first,)) : bisect_left(edits, (end,))]
        if not inside:
            continue  # Most scalars end here, which spares them the pattern below.
        prefix = _ANCHORS_AND_TAGS.match(text, first, end)
        assert prefix
        start = prefix.end()
        inside = inside[bisect_left(inside, (start,)) :]
        if not inside or inside[-1][1] > end:
            continue
        if scalar.tag in _TAGS_THAT_FIT_NO_MARK and prefix["tag"]:
            yield *prefix.span("tag"), b"!!str"
        if scalar.style or inside[0][2].startswith(b'"'):
            continue
        is_key = _COLON.match(text, end)
        if inside[0][:2] == (start, end) and not is_key and not scalar.tag:
            continue  # A mark alone parses, as a list. A tag such as `!!str` would not fit a list.
        if inside[0][0] > start and not is_in_brackets:
            continue  # So does a bracket further on in a value.
        yield start, start, b"'"
        yield from _doubled_apostrophes(text, start, end, inside)
        # Two keys may have become the same, which most parsers refuse.
        number = key_numbers.setdefault(text[start:end], len(key_numbers)) if is_key else 0
        yield end, end, b" %d'" % number if number else b"'"


def _doubled_apostrophes(text: bytes, start: int, end: int, edits: list[Edit]) -> Iterator[Edit]:
    for edit_start, edit_end, _ in [*edits, (end, end, b"")]:
        while (position := text.find(b"'", start, edit_start)) >= 0:
            yield position, position, b"'"
            start = position + 1
        start = edit_end


def _scalars(text: bytes, check_time: CheckTime) -> Iterator[tuple[yaml.ScalarEvent, bool]]:
    """Yields each scalar, and whether it is within `[]` or `{}`. Raises YAMLError.

    A document that is one scalar with no tag is left out, since any ordinary text reads as that.
    """
    in_brackets: list[bool] = []  # For each list and mapping that is open.
    for event in yaml.parse(text.translate(_AS_ASCII), yaml.CSafeLoader):
        check_time()
        if isinstance(event, yaml.CollectionStartEvent):
            in_brackets.append(bool(event.flow_style))
            if len(in_brackets) > MAX_YAML_DEPTH:
                raise yaml.YAMLError("nested too deeply")
        elif isinstance(event, yaml.CollectionEndEvent):
            in_brackets.pop()
        elif isinstance(event, yaml.ScalarEvent) and (in_brackets or event.tag):
            yield event, bool(in_brackets) and in_brackets[-1]
