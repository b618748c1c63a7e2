"""Lasting values, which commands and the server share: in the data folder, or sealed on Redis."""

import asyncio
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from gateway.base.sealing import Sealer
from gateway.cluster.store import StoreDown, Table


class FileTable:
    """A table in an SQLite file, which the first write creates. Raises StoreDown if it cannot be used."""

    def __init__(self, data_dir: Path, name: str) -> None:
        self._path = data_dir / f"{name}.sqlite"

    async def get(self, key: str, known: bytes | None = None) -> bytes | None:
        return (await self.get_many([key])).get(key)

    async def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        places = ", ".join("?" * len(keys))
        return dict(await self._read(f"SELECT key, value FROM format_1 WHERE key IN ({places})", *keys))

    async def keys(self) -> list[str]:
        return [key for (key,) in await self._read("SELECT key FROM format_1")]

    async def swap(self, key: str, old: bytes | None, new: bytes | None) -> bool:
        if old is None:
            return await self._write("INSERT OR IGNORE INTO format_1 VALUES (?, ?)", key, new)
        if new is None:
            return await self._write("DELETE FROM format_1 WHERE key = ? AND value = ?", key, old)
        return await self._write("UPDATE format_1 SET value = ? WHERE key = ? AND value = ?", new, key, old)

    async def put_many(self, values: Mapping[str, bytes | None]) -> None:
        """Writes in one transaction, whatever was there before. None deletes a value."""

        def write() -> None:
            with self._connect() as database:
                database.execute("BEGIN IMMEDIATE")
                for key, value in values.items():
                    if value is None:
                        database.execute("DELETE FROM format_1 WHERE key = ?", (key,))
                    else:
                        database.execute("INSERT OR REPLACE INTO format_1 VALUES (?, ?)", (key, value))
                database.execute("COMMIT")

        await asyncio.to_thread(write)

    async def _read(self, *statement: Any) -> list[Any]:
        return (await asyncio.to_thread(self._run, False, *statement))[0]

    async def _write(self, *statement: Any) -> bool:
        return (await asyncio.to_thread(self._run, True, *statement))[1] == 1

    def _run(self, creating: bool, text: str, *values: Any) -> tuple[list[Any], int]:
        with self._reporting_errors():
            if not creating and not self._path.exists():
                return [], 0
        with self._connect() as database:
            cursor = database.execute(text, values)
            return cursor.fetchall(), cursor.rowcount

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with self._reporting_errors():
            if not self._path.exists():
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.touch(0o600)
            with closing(sqlite3.connect(self._path, isolation_level=None)) as database:
                database.execute("PRAGMA secure_delete = ON")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS format_1 (key TEXT PRIMARY KEY, value BLOB NOT NULL)"
                )
                yield database

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            down = StoreDown()
            down.detail = f"{self._path}: {error}"
            raise down from None


class SealedTable:
    """Seals each value of a shared table, bound to its key. A value that does not open counts as absent."""

    def __init__(self, table: Table, sealer: Sealer, purpose: str) -> None:
        self._table = table
        self._sealer = sealer
        self._purpose = purpose

    async def keys(self) -> list[str]:
        return await self._table.keys()

    async def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        values = {}
        for key, sealed in (await self._table.get_many(keys)).items():
            if (value := self._sealer.open(sealed, self._purpose, key)) is not None:
                values[key] = value
        return values

    async def put_many(self, values: Mapping[str, bytes | None]) -> None:
        """Overwrites whatever was there. None deletes a value."""
        await asyncio.gather(*(self._put(key, value) for key, value in values.items()))

    async def _put(self, key: str, value: bytes | None) -> None:
        sealed = None if value is None else self._sealer.seal(value, self._purpose, key)
        while not await self._table.swap(key, await self._table.get(key), sealed):
            pass  # Another replica wrote in between.
