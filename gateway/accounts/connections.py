"""Users' connections: sealed on Redis or in the data folder, and remembered by each replica."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import msgspec

from gateway.accounts.records import Connection, Key
from gateway.auth.revocations import Revocations
from gateway.base.cache import Cache
from gateway.base.tasks import spawn
from gateway.config.settings import Settings
from gateway.protocol.messages import Json, encode
from gateway.store.interface import LOST, Store, StoreDown, Table
from gateway.store.opening import make_sealer
from gateway.store.tables import FileTable

MAX_REMEMBERED = 20_000
SWEEP_SECONDS = 3600
RETRY_SECONDS = 0.25

Change: TypeAlias = Callable[[Connection | None], Connection | None]

log = logging.getLogger(__name__)


def _table(settings: Settings, store: Store) -> Table:
    return store.table("accounts") or FileTable(settings.data_dir, "accounts")


async def drop_connections(settings: Settings, store: Store, tenant: str, user: str | None) -> None:
    """Of one user, or of a whole tenant."""
    table = _table(settings, store)
    for key in map(Key.parse, await table.keys()):
        while key.tenant == tenant and user in (None, key.user) and (sealed := await table.get(key.text)):
            await table.swap(key.text, sealed, None)


class Connections:
    """Whatever needs the store raises StoreDown while it is away."""

    def __init__(
        self, settings: Settings, store: Store, revocations: Revocations, on_change: Callable[[Key], None]
    ) -> None:
        self._store = store
        self._revocations = revocations
        self._on_change = on_change
        self._table = _table(settings, store)
        self._sealer = make_sealer(settings)
        self._newest_sealer = make_sealer(msgspec.structs.replace(settings, secret=settings.secret[:1]))
        self._remembered: Cache[Key, tuple[Connection | None]] = Cache(MAX_REMEMBERED)
        self._unsaved: dict[Key, Connection] = {}
        self._journal = FileTable(settings.data_dir, "unsaved-accounts")
        # So that a slow read cannot be remembered after a later one.
        self._turns = [asyncio.Lock() for _ in range(64)]
        self._doubt = asyncio.Event()
        store.subscribe("account", self._heard)
        store.subscribe(LOST, lambda event: self._doubt.set())
        revocations.listeners.append(self._doubt.set)

    def remembered(self, key: Key) -> Connection | None:
        return (self._remembered.get(key) or (None,))[0]

    async def get(self, key: Key) -> Connection | None:
        known = self._remembered.get(key)
        if known is None or (known[0] and self._is_revoked(key, known[0])):
            return await self.update(key)
        return known[0]

    async def update(
        self, key: Key, change: Change = lambda same: same, remember: bool = True
    ) -> Connection | None:
        """Atomic among replicas. It also mends what is out of date, and seals with the newest secret."""
        async with self._turns[hash(key) % len(self._turns)]:
            while True:
                sealed = await self._table.get(key.text)
                current = stored = self._open(key, sealed)
                known = self._unsaved.get(key) or self.remembered(key)
                # The store has missed a refresh, or has gone back in time.
                if stored and known and known.made == stored.made and known.serial > stored.serial:
                    current = known
                wanted = change(None if current and self._is_revoked(key, current) else current)
                if wanted == stored and (
                    stored is None or self._newest_sealer.open(sealed or b"", "account", *key)
                ):
                    break
                if await self._table.swap(key.text, sealed, self._seal(key, wanted) if wanted else None):
                    break
            before = self._remembered.get(key)
            if before or remember:
                self._remembered.put(key, (wanted,), 24 * SWEEP_SECONDS)
            if self._unsaved.get(key) is known:
                self._unsaved.pop(key, None)
        replaced = _made(wanted) != _made(stored)
        if replaced or (wanted and stored and wanted.serial != stored.serial):
            self._store.publish("account", {"key": key, "replaced": replaced})
        if before and not replaced and _made(before[0]) != _made(wanted):
            self._on_change(key)
        return wanted

    async def refreshed(self, key: Key, connection: Connection) -> None:
        """Its refresh token may be the only good one. If the store fails, it waits in the data folder."""
        self._unsaved[key] = connection
        try:
            await self.update(key)
        except StoreDown:
            self._remembered.put(key, (connection,), 24 * SWEEP_SECONDS)
            try:
                await self._journal.swap(
                    key.text, await self._journal.get(key.text), self._seal(key, connection)
                )
            except StoreDown as down:
                log.error("a refreshed token is in memory only, until the store is back: %s", down.detail)
            self._doubt.set()

    def _heard(self, event: Json) -> None:
        async def reread() -> None:
            with suppress(StoreDown):
                await self.update(key, remember=False)

        key = Key(*event["key"])
        if event["replaced"]:
            self._remembered.discard(key)
            self._on_change(key)
        spawn(reread())

    async def tend(self) -> None:
        """Goes over every connection at start-up, hourly, and when news of one may have been missed."""
        first = True
        while True:
            self._doubt.clear()
            try:
                await self.recover()
                for key, _ in self._remembered.items():
                    await self.update(key)
                keys = list(map(Key.parse, await self._table.keys()))
                usable = sum([bool(await self.update(key, remember=False)) for key in keys])
            except StoreDown:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if first:
                first = False
                log.info(
                    "%d of %d stored accounts are usable, and sealed with the first secret", usable, len(keys)
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._doubt.wait(), SWEEP_SECONDS)

    async def recover(self) -> None:
        """Stores the refreshed tokens that this process, or the last one in its data folder, could not."""
        journal = {}
        with suppress(StoreDown):
            journal = {Key.parse(text): await self._journal.get(text) for text in await self._journal.keys()}
        for key, sealed in journal.items():
            if connection := self._open(key, sealed):
                self._unsaved.setdefault(key, connection)
        for key in list(self._unsaved):
            await self.update(key)
        for key, sealed in journal.items():
            await self._journal.swap(key.text, sealed, None)

    def _is_revoked(self, key: Key, connection: Connection) -> bool:
        return connection.made < self._revocations.table.shut_out_until(key.tenant, key.user)

    def _seal(self, key: Key, connection: Connection) -> bytes:
        return self._sealer.seal(encode(connection), "account", *key)

    def _open(self, key: Key, sealed: bytes | None) -> Connection | None:
        """One that does not open stays where it is: the secret may be missing by mistake."""
        try:
            return msgspec.json.decode(
                self._sealer.open(sealed or b"", "account", *key) or b"", type=Connection
            )
        except ValueError:
            return None


def _made(connection: Connection | None) -> float | None:
    return connection.made if connection else None
