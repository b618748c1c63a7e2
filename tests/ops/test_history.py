"""The history's files: written within their bounds, and searched."""

import itertools
import os
import random
import time
from datetime import UTC, datetime

import pytest

from gateway.config.history import HistorySettings
from gateway.protocol.messages import encode
from gateway.telemetry.history import queries, segments, writing
from gateway.telemetry.history.counting import Counts, count_calls
from gateway.telemetry.history.queries import Search
from gateway.telemetry.history.segments import history_folder, list_segments
from gateway.telemetry.history.writing import HistoryWriter
from gateway.telemetry.reasons import describe_backend_error
from gateway.telemetry.record import Record


def line(**fields):
    return encode(Record(datetime.now(UTC), "", **{"method": "tools/call"} | fields)) + b"\n"


@pytest.mark.parametrize("slice_size", [2**18, 1000, 150])
def test_a_search_finds_what_a_plain_filter_does_across_files_and_writers(tmp_path, monkeypatch, slice_size):
    monkeypatch.setattr(segments, "SLICE_SIZE", slice_size)
    chance, written = random.Random(1), []
    writers = [HistoryWriter(tmp_path, HistorySettings(size=2**20)) for _ in range(2)]
    for number in range(1500):
        fields = {"user": chance.choice(["a", "ab", 'q"\n']), "decision": chance.choice(["allow", "deny"])}
        # What a caller puts in an argument must not pass for a field of the line.
        writers[number % 2].add(line(**fields, status=number, arguments={"user": "a", "decision": "deny"}))
        written.append(fields)
    folder = history_folder(tmp_path)
    assert len(list_segments(folder)) > 4

    for fields in ({}, {"user": "a"}, {"user": 'q"\n', "decision": "deny"}, {"user": "nobody"}):
        found, before = [], None
        while True:
            page = queries.search(folder, Search(fields=fields, before=before, limit=170))
            found += [each.status for each in page.lines]
            if not page.has_more:
                break
            before = queries.ended_at(page.lines[-1])
        assert found[::-1] == [
            number for number, each in enumerate(written) if fields.items() <= each.items()
        ]


@pytest.mark.parametrize("step", [60, 1800, 3 * 3600])
def test_counts_agree_with_a_plain_count(tmp_path, step):
    chance, now = random.Random(1), time.time()
    writer, records = HistoryWriter(tmp_path, HistorySettings(size=2**20)), []
    for _ in range(600):
        record = Record(datetime.fromtimestamp(now - chance.random() * 12 * step, UTC), "")
        record.tenant, record.backend = chance.choice("ab"), chance.choice("xyz")
        record.method, record.count = chance.choice(["tools/call", "tools/list"]), chance.choice([1, 7])
        record.decision, record.outcome = chance.choice(
            [("allow", "ok"), ("allow", "timeout"), ("deny", "rate")]
        )
        writer.add(encode(record) + b"\n")
        records.append(record)
    since = (int(now) // step - 8) * step

    def assert_agrees(tally, calls):
        assert tally.refusals.get("rate", 0) == sum(each.count for each in calls if each.decision == "deny")
        assert sum(tally.durations.values()) == sum(each.count for each in calls if each.decision == "allow")
        assert tally.failed == sum(each.count for each in calls if each.outcome == "timeout")

    for tenant, backend in itertools.product((None, "a"), (None, "x")):
        counts = count_calls(history_folder(tmp_path), since, step, tenant, backend)
        calls = [each for each in records if each.method == "tools/call" and each.time.timestamp() >= since]
        calls = [each for each in calls if tenant in (None, each.tenant) and backend in (None, each.backend)]
        assert counts.by_interval.keys() == {each.time.timestamp() // step * step for each in calls}
        assert counts.by_backend.keys() == {each.backend for each in calls}
        for start, tally in counts.by_interval.items():
            assert_agrees(tally, [each for each in calls if start <= each.time.timestamp() < start + step])
        for name, tally in counts.by_backend.items():
            assert_agrees(tally, [each for each in calls if each.backend == name])


def test_the_oldest_lines_go_when_the_history_is_too_large_or_too_old(tmp_path):
    writer, folder = HistoryWriter(tmp_path, HistorySettings(size=2**16, age=1000)), history_folder(tmp_path)
    for number in range(1000):
        writer.add(line(status=number))
    assert 2**15 < sum(segment.size for segment in list_segments(folder)) <= 2**16 + 1000
    assert queries.search(folder, Search(limit=1)).lines[0].status == 999

    newest, *older = list_segments(folder)
    for segment in older:
        os.utime(segment.path, (0, time.time() - 1001))
    HistoryWriter(tmp_path, HistorySettings(size=2**16, age=1000)).add(b"")
    assert list_segments(folder) == [newest]


def test_a_full_disk_or_a_deleted_folder_costs_lines_and_raises_nothing(tmp_path, monkeypatch, caplog):
    writer, folder = HistoryWriter(tmp_path, HistorySettings()), history_folder(tmp_path)
    monkeypatch.setattr(writing, "RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(writing, "DISK_RESERVE", 2**70)
        writer.add(line(status=1))
    assert "cannot be added to the history" in caplog.text
    writer.add(line(status=2))
    list_segments(folder)[0].path.unlink()
    folder.rmdir()
    writer.add(line(status=3))
    assert [each.status for each in queries.search(folder, Search()).lines] == [3]


def test_a_stored_file_opens_and_its_damaged_lines_are_skipped(tmp_path):
    folder = tmp_path / "history" / "1"
    folder.mkdir(parents=True)
    stored = (
        b'{"time":"2027-01-04T10:00:00Z","address":"","tenant":"t","user":"u","method":"tools/call",'
        b'"backend":"b","tool":"x","decision":"allow","outcome":"ok","duration_ms":8,"later_field":1,'
        b'"arguments":{"n":1e400}}\n'
    )
    (folder / "1799056800000-00ff.jsonl").write_bytes(stored + b"\0\0}\n\n" + stored + stored[:50])

    assert len(queries.search(folder, Search(fields={"user": "u"})).lines) == 2
    counts = count_calls(folder, 0, 3600, "t", None)
    assert counts.by_interval == {1799056800: counts.by_backend["b"]}
    assert list(counts.by_backend["b"].durations.values()) == [2]
    assert counts.by_backend["b"].percentile(0.5) == 8
    assert count_calls(folder, 0, 3600, "other", None) == Counts({}, {})
    (group,), is_cut = queries.group_calls(folder, 0, None)
    assert group.count == 2
    assert not is_cut


@pytest.mark.parametrize(
    ("message", "ending"),
    [
        ("connect ECONNREFUSED 10.0.0.1:5432", "(internal error), which mentions: ECONNREFUSED"),
        ('syntax error at or near "alice@example.com"', "which mentions: syntax error"),
        ("Key (ssn)=(078-05-1120) already exists", "error -32603 (internal error)"),
    ],
)
def test_a_backends_error_is_described_without_the_data_that_it_quotes(message, ending):
    assert describe_backend_error(-32603, message).endswith(ending)


def test_a_bug_in_the_history_does_not_reach_the_thread_of_the_audit_log(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writing, "RETRY_SECONDS", 0)
    writer = HistoryWriter(tmp_path, HistorySettings())
    with monkeypatch.context() as broken:
        broken.setattr(writing, "new_segment_path", lambda folder: 1 / 0)
        writer.add(b"lost\n")
    writer.add(b"kept\n")
    writer.close()
    assert "ZeroDivisionError" in caplog.text
    assert [segment.path.read_text() for segment in list_segments(history_folder(tmp_path))] == ["kept\n"]
