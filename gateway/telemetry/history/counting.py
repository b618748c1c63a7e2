"""Counts the calls of one history folder, for the console's charts. It blocks, so call it in a thread."""

import functools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from gateway.telemetry.failures import FAILED_OUTCOMES
from gateway.telemetry.history.queries import CALL_METHODS
from gateway.telemetry.history.segments import Segment, parsed_lines, segments_between

BINS_PER_DOUBLING = 4
"""Durations are counted in bins of this width, so a percentile is within a tenth of the truth."""
COMMON_STEP = 1800
"""Charts whose step is a multiple of these seconds, as a day's and a week's are, share one reading."""
MAX_CACHED_SEGMENTS = 1024

_EPOCH = datetime.fromtimestamp(0, UTC)
_FIRST_BIN = -28
_BIN_ENDS = [2 ** ((number + 0.5) / BINS_PER_DOUBLING) for number in range(_FIRST_BIN, 100)]
"""In milliseconds, from a hundredth of one to nine hours."""


class Tally(msgspec.Struct, array_like=True, gc=False):
    """What some calls add up to."""

    refusals: dict[str, int] = {}
    """By outcome."""
    durations: dict[int, int] = {}
    """The calls that were not refused, by the bin of their duration."""
    failed: int = 0

    def add(self, other: "Tally") -> None:
        refusals, durations = self.refusals, self.durations
        for outcome, calls in other.refusals.items():
            refusals[outcome] = refusals.get(outcome, 0) + calls
        for duration_bin, calls in other.durations.items():
            durations[duration_bin] = durations.get(duration_bin, 0) + calls
        self.failed += other.failed

    def percentile(self, share: float) -> float | None:
        """Returns the milliseconds in the middle of its bin, or None if there is no duration."""
        remaining = sum(self.durations.values()) * share
        for duration_bin, calls in sorted(self.durations.items()):
            remaining -= calls
            if remaining <= 0:
                return round(math.pow(2, (_FIRST_BIN + duration_bin) / BINS_PER_DOUBLING), 2)
        return None


def sum_of(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return total


class Counts(msgspec.Struct, frozen=True):
    """The same calls, added up in two ways."""

    by_interval: dict[int, Tally]
    """The key is the start of the interval."""
    by_backend: dict[str, Tally]


class _Call(msgspec.Struct, gc=False):
    """The fields of a line that are counted."""

    time: datetime
    tenant: str = ""
    method: str = ""
    backend: str = ""
    decision: str = ""
    outcome: str = ""
    duration_ms: float = 0
    count: int = 1


_unpack = msgspec.msgpack.Decoder(dict[int, dict[str, Tally]]).decode


def count_calls(folder: Path, since: int, step: int, tenant: str | None, backend: str | None) -> Counts:
    """Counts calls, and requests whose token was refused. `since` is a multiple of `step`."""
    by_interval, by_backend = defaultdict[int, Tally](Tally), defaultdict[str, Tally](Tally)
    for segment in segments_between(folder, since):
        packed = _count_segment(segment, step if step % COMMON_STEP else COMMON_STEP, tenant)
        for start, tallies in _unpack(packed).items():
            for name, tally in tallies.items():
                if start >= since and backend in (None, name):
                    by_interval[start // step * step].add(tally)
                    by_backend[name].add(tally)
    return Counts(dict(by_interval), dict(by_backend))


@functools.lru_cache(maxsize=MAX_CACHED_SEGMENTS)
def _count_segment(segment: Segment, step: int, tenant: str | None) -> bytes:
    """Returns tallies by interval and backend. A finished file never changes, so they are cached, packed."""
    intervals: dict[int, dict[str, Tally]] = {}
    began = ended = _EPOCH
    for call in parsed_lines(segment, _Call):
        is_refused = call.decision == "deny"
        is_counted = call.method in CALL_METHODS or (is_refused and not call.method)
        if not is_counted or (tenant is not None and call.tenant != tenant):
            continue
        if not began <= call.time < ended:  # Comparing times costs far less than converting them.
            start = int(call.time.timestamp()) // step * step
            began, ended = datetime.fromtimestamp(start, UTC), datetime.fromtimestamp(start + step, UTC)
            tallies = intervals.setdefault(start, defaultdict(Tally))
        tally = tallies[call.backend]
        if is_refused:
            tally.refusals[call.outcome] = tally.refusals.get(call.outcome, 0) + call.count
            continue
        duration_bin = bisect_left(_BIN_ENDS, call.duration_ms)
        tally.durations[duration_bin] = tally.durations.get(duration_bin, 0) + call.count
        if call.outcome in FAILED_OUTCOMES:
            tally.failed += call.count
    return msgspec.msgpack.encode(intervals)
