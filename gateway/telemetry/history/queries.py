"""Searches and groups the lines of one history folder. All of it blocks, so call it in a thread.

Lines are ordered by when their request ended, as they are in the audit log.
"""

import math
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from gateway.protocol.messages import decode, encode
from gateway.telemetry.history.segments import (
    CLOCK_SLACK,
    Segment,
    parsed_lines,
    segments_between,
    slices_from_end,
)
from gateway.telemetry.record import READ_PREFIX, Record

CALL_METHODS = frozenset(("tools/call", "prompts/get", "resources/read"))
MAX_PAGE_SIZE = 8 * 2**20
MAX_CALL_GROUPS = 20_000

_SAMPLE_SIZE = 2**16


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """Which lines are wanted."""

    fields: dict[str, str] = {}
    """The exact value of each of these fields. A `method` that ends in a slash is a prefix."""
    text: str = ""
    since: float = 0
    before: float | None = None
    limit: int = 100


class Found(msgspec.Struct, frozen=True):
    """The latest lines that match, newest first."""

    lines: list[Record]
    has_more: bool


def ended_at(record: Record) -> float:
    return record.time.timestamp() + record.duration_ms / 1000


def search(folder: Path, wanted: Search) -> Found:
    """An operator's own queries are left out, unless a method is asked for."""
    found: list[tuple[float, int, Record]] = []
    has_more = False
    for segment in segments_between(folder, wanted.since, wanted.before):
        if has_more and segment.modified + CLOCK_SLACK < found[-1][0]:
            break
        found += _search_segment(segment, wanted)
        found.sort(key=lambda each: each[0], reverse=True)
        count = _fitting([size for _, size, _ in found], wanted.limit)
        has_more = has_more or count < len(found)
        del found[count:]
    return Found([record for _, _, record in found], has_more)


def _fitting(sizes: list[int], limit: int) -> int:
    """Returns how many of the first lines make one page."""
    total = 0
    for count, size in enumerate(sizes):
        total += size
        if count == limit or total > MAX_PAGE_SIZE:
            return count
    return len(sizes)


class _Times(msgspec.Struct, gc=False):
    """The fields of a line that say when its request ended. They cost a fraction of the whole to parse."""

    time: datetime
    duration_ms: float = 0


_decode_times = msgspec.json.Decoder(_Times).decode


def _search_segment(segment: Segment, wanted: Search) -> Iterator[tuple[float, int, Record]]:
    """Yields the end, the size and the content of its last matching lines: one more than the limit."""
    exact, prefix = dict(wanted.fields), ""
    if exact.get("method", "").endswith("/"):
        prefix = exact.pop("method")
    needles = [encode({name: value})[1:-1] for name, value in exact.items()]
    if prefix:
        needles.append(encode({"method": prefix})[1:-2])
    if wanted.text:
        needles.append(encode(wanted.text)[1:-1])
    before = math.inf if wanted.before is None else wanted.before
    count = 0
    for line in _lines_with(segment, needles):
        try:
            times = _decode_times(line)
            ended = times.time.timestamp() + times.duration_ms / 1000
            if not wanted.since <= ended < before:
                continue
            record = msgspec.convert(decode(line), Record)
        except ValueError:
            continue  # A power cut can leave a damaged line.
        # The bytes of a field may also have been found among a call's arguments.
        if any(getattr(record, name) != value for name, value in exact.items()):
            continue
        if not record.method.startswith(prefix):
            continue
        if "method" not in wanted.fields and _is_query(record):
            continue
        yield ended, len(line), record
        count += 1
        if count > wanted.limit:
            return


def _is_query(record: Record) -> bool:
    """Whether someone has only looked, by a command or at a page. A call with a token is never one."""
    if record.token_id:
        return False
    if record.method.startswith(READ_PREFIX):
        return bool(record.user)
    # What is changed in the console has a line of its own. The forms of `URL/me` are named in `tool`.
    is_page = record.method == "console" or (record.method == "me" and not record.tool)
    return is_page and record.decision == "allow"


def _lines_with(segment: Segment, needles: list[bytes]) -> Iterator[bytes]:
    """Yields the lines that hold every needle, the last one first."""
    rarest, others = b"", needles
    for data in slices_from_end(segment):
        if not rarest:
            rarest, *others = sorted(needles, key=data[:_SAMPLE_SIZE].count) or [b"}"]
        end = len(data)
        while end > 0 and (position := data.rfind(rarest, 0, end)) >= 0:
            start = data.rfind(b"\n", 0, position) + 1
            line = data[start : data.find(b"\n", position)]
            for needle in others:
                if needle not in line:
                    break
            else:
                yield line
            end = start - 1


class CallGroup(msgspec.Struct, frozen=True):
    """Calls that a policy cannot tell apart, as far as their audit lines show."""

    tenant: str
    user: str
    client: str
    method: str
    backend: str
    tool: str
    arguments: dict[str, Any]
    """Only those that were recorded."""
    count: int
    endpoint: str = ""


class _ReplayedCall(msgspec.Struct, gc=False):
    """The fields of a line that make a `CallGroup`."""

    time: datetime
    tenant: str = ""
    user: str = ""
    client: str = ""
    method: str = ""
    backend: str = ""
    tool: str = ""
    endpoint: str = ""
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


def group_calls(folder: Path, since: float, tenant: str | None) -> tuple[list[CallGroup], bool]:
    """Returns the distinct calls, and whether older ones were left out for their number."""
    counts: dict[tuple[str, str, str, str, str, str, bytes, str], int] = {}
    size, is_cut = 0, False
    for segment in segments_between(folder, since):
        if is_cut:
            break
        for call in parsed_lines(segment, _ReplayedCall):
            if call.method not in CALL_METHODS or not call.tool or tenant not in (None, call.tenant):
                continue
            if call.time.timestamp() < since:
                continue
            arguments = bytes(call.arguments)
            key = (
                call.tenant,
                call.user,
                call.client,
                call.method,
                call.backend,
                call.tool,
                arguments,
                call.endpoint,
            )
            if key in counts:
                counts[key] += 1
            elif len(counts) < MAX_CALL_GROUPS and size < MAX_PAGE_SIZE:
                counts[key] = 1
                size += len(arguments)
            else:
                is_cut = True
    groups = [CallGroup(*key[:6], decode(key[6]), count, endpoint=key[7]) for key, count in counts.items()]
    return groups, is_cut
