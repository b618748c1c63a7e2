"""The audit log. A thread writes it, so that a slow disk or reader never stalls a call."""

import logging
import os
import sys
import threading
from collections import deque
from pathlib import Path

import msgspec

from gateway.telemetry.metrics import AUDIT_DROPPED
from gateway.telemetry.record import Record

log = logging.getLogger(__name__)

MAX_WAITING = 100_000
FLUSH_SECONDS = 0.05
CLOSE_SECONDS = 5
# Encoding holds the interpreter's lock, so a backlog is worked off in small parts.
BATCH = 1000


class AuditLog:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file = self._open(path) if path else sys.stdout.fileno()
        self._torn = False
        self._in_hand = 0
        self._waiting: deque[Record] = deque()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._run, name="audit", daemon=True)
        self._writer.start()

    def write(self, record: Record) -> None:
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(record)
        else:
            AUDIT_DROPPED.inc()

    def close(self) -> None:
        self._closing.set()
        self._writer.join(CLOSE_SECONDS)
        if self._writer.is_alive():
            lost = len(self._waiting) + self._in_hand
            log.error("the audit log is blocked: up to %d lines were not written", lost)

    def _run(self) -> None:
        encoder = msgspec.json.Encoder()
        closing = failing = False
        while not closing:
            closing = self._closing.wait(FLUSH_SECONDS)
            while self._waiting:
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), BATCH))]
                self._in_hand = len(batch)
                problem = self._append(encoder.encode_lines(batch))
                if problem and not failing:
                    log.error("audit lines are being dropped: %s", problem)
                failing = bool(problem)

    def _append(self, lines: bytes) -> OSError | None:
        try:
            self._follow_rotation()
            if self._torn:
                os.write(self._file, b"\n")
            while lines:
                written = os.write(self._file, lines)
                self._torn, lines = not lines[:written].endswith(b"\n"), lines[written:]
        except OSError as error:
            AUDIT_DROPPED.inc(lines.count(b"\n"))
            return error
        return None

    def _follow_rotation(self) -> None:
        if self._path and not (
            self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file))
        ):
            rotated, self._file = self._file, self._open(self._path)
            os.close(rotated)

    @staticmethod
    def _open(path: Path) -> int:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
