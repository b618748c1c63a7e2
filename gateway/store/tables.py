"""Lasting values in the data folder, for a gateway with no Redis. Commands and the server share them."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from gateway.store.interface import StoreDown


class FileTable:
    """The file is made by the first write. Raises StoreDown if it cannot be used."""

    def __init__(self, data_dir: Path, name: str) -> None:
        self._path = data_dir / f"{name}.sqlite"

    async def get(self, key: str, known: bytes | None = None) -> bytes | None:
        rows = await self._read("SELECT value FROM format_1 WHERE key = ?", key)
        return rows[0] if rows else None

    async def keys(self) -> list[str]:
        return await self._read("SELECT key FROM format_1")

    async def swap(self, key: str, old: bytes | None, new: bytes | None) -> bool:
        if old is None:
            return await self._write("INSERT OR IGNORE INTO format_1 VALUES (?, ?)", key, new)
        if new is None:
            return await self._write("DELETE FROM format_1 WHERE key = ? AND value = ?", key, old)
        return await self._write("UPDATE format_1 SET value = ? WHERE key = ? AND value = ?", new, key, old)

    async def _read(self, *statement: Any) -> list[Any]:
        return (await asyncio.to_thread(self._run, False, *statement))[0]

    async def _write(self, *statement: Any) -> bool:
        return (await asyncio.to_thread(self._run, True, *statement))[1] == 1

    def _run(self, creating: bool, text: str, *values: Any) -> tuple[list[Any], int]:
        try:
            if not self._path.exists():
                if not creating:
                    return [], 0
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.touch(0o600)
            with closing(sqlite3.connect(self._path, isolation_level=None)) as database:
                database.execute("PRAGMA secure_delete = ON")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS format_1 (key TEXT PRIMARY KEY, value BLOB NOT NULL)"
                )
                cursor = database.execute(text, values)
                return [row[0] for row in cursor], cursor.rowcount
        except (OSError, sqlite3.Error) as error:
            down = StoreDown()
            down.detail = f"{self._path}: {error}"
            raise down from None
