"""Files that tell a replica with no Redis whether another has taken its lease on a `{data}` folder.

Its child holds the folder's lock, so the new holder cannot serve the user until that child has stopped.
But if Redis is down for everyone, stopping it would only lose its memory. Replicas share the data
folder, so whoever takes such a lease writes their name in a file beside the lock.
"""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from gateway.base.files import write_private

log = logging.getLogger(__name__)

_FORMAT = b"1 "


class LeaseMarker:
    """Names the last replica that took one folder's lease. Like the lock, it is never removed."""

    def __init__(self, lock: Path, replica: str) -> None:
        self._path = lock.with_suffix(".lease")
        self._ours = _FORMAT + replica.encode()

    async def write(self) -> None:
        try:
            await asyncio.to_thread(self._write_if_changed)
        except OSError as error:
            log.warning(
                "%s cannot be written, so a replica that has lost Redis may keep this user's {data} folder "
                "locked; make `data_dir` writable: %s",
                self._path,
                error,
            )

    def names_another(self) -> bool:
        """Whether another replica has taken the lease. It reads a file, so call it in a thread."""
        return self._read() not in (None, self._ours)

    def _write_if_changed(self) -> None:
        if self._read() != self._ours:
            write_private(self._path, self._ours)

    def _read(self) -> bytes | None:
        with suppress(OSError):
            return self._path.read_bytes()
        return None
