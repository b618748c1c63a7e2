"""Counts bytes for as long as the objects that hold them live."""

import weakref


class Meter:
    def __init__(self) -> None:
        self.size = 0

    def add(self, holder: object, size: int) -> None:
        self.size += size
        weakref.finalize(holder, self._remove, size).atexit = False

    def _remove(self, size: int) -> None:
        self.size -= size
