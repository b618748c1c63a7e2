"""The files of the history. Each has one writer, so replicas can share the folder."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

CLOCK_SLACK = 2
"""Seconds by which a file's times may disagree with those of its lines."""
SLICE_SIZE = 2**18
"""How much is read, and then searched or parsed, at once. The event loop cannot run during the latter."""

_NAME = re.compile(r"([0-9]{1,15})-[0-9a-f]+\.jsonl")


class Segment(NamedTuple):
    """One file of audit lines. Times are seconds since the epoch."""

    path: Path
    created: float
    modified: float
    size: int


def history_folder(data_dir: Path) -> Path:
    """The last part of the path is the version of the format."""
    return data_dir / "history" / "1"


def new_segment_path(folder: Path) -> Path:
    return folder / f"{int(time.time() * 1000)}-{secrets.token_hex(4)}.jsonl"


def list_segments(folder: Path) -> list[Segment]:
    """Returns them with the one that was written last first. Raises OSError."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    segments = []
    for name in names:
        if match := _NAME.fullmatch(name):
            with suppress(FileNotFoundError):  # Another replica has just deleted it.
                status = (folder / name).stat()
                segments.append(Segment(folder / name, int(match[1]) / 1000, status.st_mtime, status.st_size))
    return sorted(segments, key=lambda segment: (segment.modified, segment.created), reverse=True)


def segments_between(folder: Path, since: float, before: float | None = None) -> list[Segment]:
    """Returns those that may have a line of that time, in the order of `list_segments`."""
    return [
        segment
        for segment in list_segments(folder)
        if segment.modified + CLOCK_SLACK >= since
        and (before is None or segment.created - CLOCK_SLACK < before)
    ]


def slices_from_end(segment: Segment) -> Iterator[bytes]:
    """Yields its whole lines, a few hundred at a time. The slice that was written last comes first."""
    with suppress(FileNotFoundError), segment.path.open("rb", buffering=0) as file:
        end, rest = segment.size, b""
        while end > 0:
            start = max(0, end - SLICE_SIZE)
            data = os.pread(file.fileno(), end - start, start) + rest
            # The first line began before this slice, and the file's last line may be unfinished.
            first = data.find(b"\n") + 1 if start else 0
            yield data[first : data.rfind(b"\n") + 1]
            end, rest = start, data[:first]


def parsed_lines(segment: Segment, kind: type[T]) -> Iterator[T]:
    """Yields its lines in no particular order, less any that are damaged."""
    decoder = msgspec.json.Decoder(kind)
    for data in slices_from_end(segment):
        try:
            yield from decoder.decode_lines(data)
        except ValueError:
            for line in data.split(b"\n"):
                with suppress(ValueError):
                    yield decoder.decode(line)
