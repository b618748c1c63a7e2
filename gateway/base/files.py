"""Private files in the data folder, written so that no reader ever sees half of one."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def write_private(path: Path, content: bytes) -> None:
    os.replace(_draft(path, content), path)


def read_or_create(path: Path, make: Callable[[], bytes]) -> bytes:
    """Processes that race to create the file all get the winner's content."""
    if not path.exists():
        draft = _draft(path, make())
        with suppress(FileExistsError):
            os.link(draft, path)
        os.unlink(draft)
    return path.read_bytes()


def _draft(path: Path, content: bytes) -> str:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".draft-", delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return file.name
