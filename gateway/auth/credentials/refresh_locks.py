"""File locks that show whether the process that claimed a refresh is still alive.

A claim in the store cannot say that: a silent process may be dead, or only cut off from Redis with a
new refresh token in hand. The kernel releases a file lock exactly when its holder dies.
"""

import fcntl
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

_CLAIM = re.compile(r"[0-9a-f-]{1,64}")


class RefreshLocks:
    """One empty file for each refresh under way. Only a process that dies leaves its file behind."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "refreshing"

    @contextmanager
    def hold(self, claim: str) -> Iterator[None]:
        """The refresh goes on without a lock if none can be had. Others then wait for longer."""
        with ExitStack() as held:
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(self._folder / claim, os.O_RDWR | os.O_CREAT, 0o600)
                held.callback(os.close, descriptor)
                held.callback(self.remove, claim)  # Before it is closed, so that it is never seen unlocked.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                held.close()
                log.warning(
                    "no lock can be made in %s, so after a crash a token's refresh would be repeated late; "
                    "make that folder writable: %s",
                    self._folder,
                    error.strerror,
                )
            yield

    def holder_has_died(self, claim: str) -> bool:
        """False if that is unknown, as when the holder has another data folder."""
        if not _CLAIM.fullmatch(claim):
            return False
        try:
            with open(self._folder / claim, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return os.fstat(file.fileno()).st_nlink > 0  # Otherwise it has just finished.
        except OSError:
            return False

    def remove(self, claim: str) -> None:
        if _CLAIM.fullmatch(claim):
            with suppress(OSError):
                (self._folder / claim).unlink()
