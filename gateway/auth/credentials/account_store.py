"""Stores users' connected accounts, sealed, on Redis or in the data folder. Each replica caches them."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import msgspec

from gateway.auth.credentials.account_records import Account, AccountKey
from gateway.auth.tokens.revocations import Revocations
from gateway.base.cache import Cache
from gateway.base.tasks import FAILURES, spawn
from gateway.cluster.events import AccountReplaced, RevocationsChanged
from gateway.cluster.messages import AccountStored, ContactLost
from gateway.cluster.opening import make_sealer
from gateway.cluster.store import Store, StoreDown, Table
from gateway.cluster.tables import FileTable
from gateway.config.settings import Settings
from gateway.protocol.messages import encode

MAX_CACHED_ACCOUNTS = 20_000
SWEEP_SECONDS = 3600
RETRY_SECONDS = 0.25

Change: TypeAlias = Callable[[Account | None], Account | None]

log = logging.getLogger(__name__)


def _table(settings: Settings, store: Store) -> Table:
    return store.table("accounts") or FileTable(settings.data_dir, "accounts")


async def delete_accounts(settings: Settings, store: Store, tenant: str, user: str | None) -> None:
    """Deletes the connected accounts of one user or, if `user` is None, of a whole tenant."""
    table = _table(settings, store)
    for key in map(AccountKey.parse, await table.keys()):
        while key.tenant == tenant and user in (None, key.user) and (sealed := await table.get(key.text)):
            await table.swap(key.text, sealed, None)


class AccountStore:
    """The table of accounts and this replica's cache of it. Raises StoreDown if the table is unavailable."""

    def __init__(self, settings: Settings, store: Store, revocations: Revocations) -> None:
        self._store = store
        self._revocations = revocations
        self._table = _table(settings, store)
        self._sealer = make_sealer(settings)
        self._newest_sealer = make_sealer(msgspec.structs.replace(settings, secret=settings.secret[:1]))
        self._cache: Cache[AccountKey, tuple[Account | None]] = Cache(MAX_CACHED_ACCOUNTS)
        self._ended: Cache[tuple[AccountKey, float], bool] = Cache(MAX_CACHED_ACCOUNTS)
        """The key and `made` of deleted accounts, so that restoring an old snapshot does not revive them."""
        self._unsaved: dict[AccountKey, Account] = {}
        self._journal = FileTable(settings.data_dir, "unsaved-accounts")
        # Updates of one key take turns, so that a slow read cannot replace a later one in the cache.
        self._locks = [asyncio.Lock() for _ in range(64)]
        self._recheck_needed = asyncio.Event()
        store.events.subscribe(AccountStored, self._on_stored)
        store.events.subscribe(ContactLost, lambda event: self._recheck_needed.set())
        store.events.subscribe(RevocationsChanged, self._on_revocations_changed)

    def cached(self, key: AccountKey) -> Account | None:
        entry = self._cache.get(key)  # A tuple, so that "no account" can be cached too.
        return entry[0] if entry else None

    async def get(self, key: AccountKey) -> Account | None:
        known = self._cache.get(key)
        if known is None or (known[0] and self._is_revoked(key, known[0])):
            return await self.update(key)
        return known[0]

    async def update(
        self, key: AccountKey, change: Change = lambda same: same, cache: bool = True
    ) -> Account | None:
        """Applies `change` atomically among replicas, and returns the result.

        It also replaces a stored value that is out of date, or is sealed with an older secret.
        """
        async with self._locks[hash(key) % len(self._locks)]:
            while True:
                sealed = await self._table.get(key.text)
                current = stored = self._open(key, sealed)
                unsaved = self._unsaved.get(key)
                known = _later(unsaved, self.cached(key))
                # The store has missed a refresh, or was restored from an old snapshot.
                if stored and known and known.made == stored.made and known.serial > stored.serial:
                    current = known
                if current and (self._is_revoked(key, current) or self._ended.get((key, current.made))):
                    current = None
                wanted = change(current)
                if wanted == stored and (
                    stored is None or self._newest_sealer.open(sealed or b"", "account", *key)
                ):
                    break
                if await self._table.swap(key.text, sealed, self._seal(key, wanted) if wanted else None):
                    break
            before = self._cache.get(key)
            if before or cache:
                self._cache.put(key, (wanted,), 24 * SWEEP_SECONDS)
            if self._unsaved.get(key) is unsaved:
                self._unsaved.pop(key, None)
        replaced = _made(wanted) != _made(stored)
        if replaced or (wanted and stored and wanted.serial != stored.serial):
            ended = _made(stored) if replaced else None
            self._store.publish(AccountStored(key=key, replaced=replaced, ended=ended))
        if before and not replaced and _made(before[0]) != _made(wanted):
            self._announce_replaced(key)
        return wanted

    async def refreshed(self, key: AccountKey, account: Account) -> None:
        """Saves an account after a refresh, to a journal in the data folder and to the store at once.

        Its refresh token may be the only one that works, and whichever write is quicker protects it from
        a crash. The journal's copy is deleted once the store has it.
        """
        self._unsaved[key] = account
        sealed = self._seal(key, account)
        journaling = spawn(self._write_journal(key, sealed))
        try:
            await self.update(key)
        except StoreDown:
            self._cache.put(key, (account,), 24 * SWEEP_SECONDS)
            if problem := await journaling:
                log.error(
                    "a user's refreshed token could not be stored, so a restart now would disconnect their "
                    "account; check Redis and `data_dir`: %s",
                    problem,
                )
            self._recheck_needed.set()
        else:
            await journaling
            with suppress(StoreDown):
                await self._journal.swap(key.text, sealed, None)

    async def _write_journal(self, key: AccountKey, sealed: bytes) -> str | None:
        """Returns the problem, if it could not be written."""
        try:
            while not await self._journal.swap(key.text, await self._journal.get(key.text), sealed):
                continue
        except StoreDown as down:
            return down.detail
        return None

    def _announce_replaced(self, key: AccountKey) -> None:
        self._store.events.emit(AccountReplaced(tenant=key.tenant, user=key.user, backend=key.backend))

    def _on_revocations_changed(self, event: RevocationsChanged) -> None:
        if not event.only_tokens:
            self._recheck_needed.set()

    def _on_stored(self, event: AccountStored) -> None:
        async def reread() -> None:
            with suppress(StoreDown):
                await self.update(key, cache=False)

        key = AccountKey(*event.key)
        if event.ended:
            self._ended.put((key, event.ended), True, 24 * SWEEP_SECONDS)
        if event.replaced:
            self._cache.discard(key)
            self._announce_replaced(key)
        spawn(reread())

    async def check_periodically(self, on_claimed: Callable[[AccountKey, Account], None]) -> None:
        """Checks every account at start-up, hourly, and whenever an event may have been missed.

        `on_claimed` is called for each that is being refreshed, since the process doing so may have died.
        """
        first = True
        while True:
            self._recheck_needed.clear()
            try:
                await self.recover()
                for key, _ in self._cache.items():
                    await self._check(key, on_claimed)
                keys = list(map(AccountKey.parse, await self._table.keys()))
                usable = sum([await self._check(key, on_claimed) for key in keys])
            except StoreDown:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if first:
                first = False
                log.info(
                    "%d of %d stored accounts are usable, and sealed with the first secret", usable, len(keys)
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._recheck_needed.wait(), SWEEP_SECONDS)

    async def _check(self, key: AccountKey, on_claimed: Callable[[AccountKey, Account], None]) -> bool:
        """Returns whether the account is usable. One that is damaged must not stop the rest."""
        try:
            account = await self.update(key, cache=False)
            if account and account.claim:
                on_claimed(key, account)
        except StoreDown:
            raise
        except Exception:
            FAILURES.labels("accounts").inc()
            log.exception("a stored account at %r could not be checked, which is a bug", key.backend)
            return False
        return account is not None

    async def recover(self, only: AccountKey | None = None) -> None:
        """Stores the refreshed tokens that this process, or another with its data folder, could not."""
        journal = {}
        with suppress(StoreDown):
            keys = [only] if only else map(AccountKey.parse, await self._journal.keys())
            journal = {key: await self._journal.get(key.text) for key in keys}
        opened = {key: found for key, sealed in journal.items() if (found := self._open(key, sealed))}
        for key, account in opened.items():
            if _later(self._unsaved.get(key), account) is account:
                self._unsaved[key] = account
        for key in list(self._unsaved):
            if only in (None, key):
                await self.update(key)
        for key in opened:
            await self._journal.swap(key.text, journal[key], None)

    def _is_revoked(self, key: AccountKey, account: Account) -> bool:
        return account.made < self._revocations.table.shut_out_until(key.tenant, key.user)

    def _seal(self, key: AccountKey, account: Account) -> bytes:
        return self._sealer.seal(encode(account), "account", *key)

    def _open(self, key: AccountKey, sealed: bytes | None) -> Account | None:
        """Returns None for a value that cannot be opened. It is not deleted: a secret may be missing."""
        try:
            return msgspec.json.decode(self._sealer.open(sealed or b"", "account", *key) or b"", type=Account)
        except ValueError:
            return None


def _later(first: Account | None, second: Account | None) -> Account | None:
    """Returns the more recent account, or the first if they are equally recent."""
    return max(filter(None, (first, second)), key=lambda each: (each.made, each.serial), default=None)


def _made(account: Account | None) -> float | None:
    return account.made if account else None
