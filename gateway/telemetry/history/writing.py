"""Adds audit lines to the history, and keeps it within its age and size."""

import errno
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from gateway.base.files import make_private_folder
from gateway.config.history import HistorySettings
from gateway.telemetry.history.segments import history_folder, list_segments, new_segment_path
from gateway.telemetry.metrics import HISTORY_FAILING

log = logging.getLogger(__name__)

MAX_SEGMENT_SIZE = 4 * 2**20
MAX_SEGMENT_SECONDS = 3600
MIN_SEGMENTS = 16
"""Files are deleted whole, so a small history has smaller ones."""
DISK_RESERVE = 64 * 2**20
"""The history leaves this much of the disk free, so that it is never why the audit log cannot be written."""
RETRY_SECONDS = 10


class HistoryWriter:
    """Only the audit log's thread uses it. If it fails, lines are missing from the history, and no more."""

    def __init__(self, data_dir: Path, settings: HistorySettings) -> None:
        self._folder = history_folder(data_dir)
        self._settings = settings
        self._segment_size = min(MAX_SEGMENT_SIZE, settings.size // MIN_SEGMENTS)
        self._segment_seconds = min(MAX_SEGMENT_SECONDS, settings.age / MIN_SEGMENTS)
        self._file: int | None = None
        self._opened_at = 0.0
        self._prune_at = 0.0
        self._failed_at: float | None = None

    def add(self, lines: bytes) -> None:
        """Takes whole lines. Call it now and then with none, so that an idle gateway deletes old ones."""
        now = time.monotonic()
        if self._failed_at is not None and now < self._failed_at + RETRY_SECONDS:
            return
        try:
            if lines:
                self._append(lines, now)
            elif now >= self._prune_at:
                self._prune(now)
        except Exception as error:  # Anything that escaped would end the thread that writes the audit log.
            self.close()  # The file may end in half a line, which nothing may follow.
            if self._failed_at is None:
                log.error(
                    "audit lines cannot be added to the history in %s: %s. `mcp-gateway audit` will miss "
                    "them until that is fixed",
                    self._folder,
                    error,
                    exc_info=not isinstance(error, OSError),
                )
            self._failed_at = now
            HISTORY_FAILING.set(1)

    def _append(self, lines: bytes, now: float) -> None:
        if self._file is None or self._is_finished(self._file, now):
            self.close()
            make_private_folder(self._folder)
            if self._prune(now) < DISK_RESERVE:
                raise OSError(errno.ENOSPC, f"the disk has less than {DISK_RESERVE // 2**20} MiB free")
            self._file = os.open(new_segment_path(self._folder), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            self._opened_at = now
        if os.write(self._file, lines) < len(lines):
            raise OSError(errno.ENOSPC, "the disk is full")
        if self._failed_at is not None:
            log.info("audit lines are being added to the history again")
            self._failed_at = None
            HISTORY_FAILING.set(0)

    def _is_finished(self, file: int, now: float) -> bool:
        status = os.fstat(file)
        is_deleted = status.st_nlink == 0
        return (
            is_deleted
            or status.st_size >= self._segment_size
            or now > self._opened_at + self._segment_seconds
        )

    def _prune(self, now: float) -> int:
        """Deletes the oldest files until there is room for a new one. Returns the disk's free bytes."""
        self._prune_at = now + min(60, self._segment_seconds)
        if not self._folder.exists():
            return 0
        segments, free = list_segments(self._folder), shutil.disk_usage(self._folder).free
        total = sum(segment.size for segment in segments)
        room = self._settings.size - (self._segment_size if self._file is None else 0)
        oldest_kept = time.time() - self._settings.age
        while segments and (total > room or segments[-1].modified < oldest_kept or free < DISK_RESERVE):
            oldest = segments.pop()
            oldest.path.unlink(missing_ok=True)
            total, free = total - oldest.size, free + oldest.size
        return free

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            with suppress(OSError):  # A network file system may report a failed write only now.
                os.close(file)
