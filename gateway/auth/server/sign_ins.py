"""Stores sign-ins, sealed, on Redis or in the data folder.

A sign-in is one user's consent to one client, with the provider's tokens behind it. Its key is
`TENANT-USER-RANDOM`, where the first two are hashes. The row `TENANT-USER` lists that user's keys.
"""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from typing import Literal

import msgspec

from gateway.auth.login.login import ProviderTokens
from gateway.auth.oauth.errors import InvalidToken
from gateway.auth.server.clients import ClientKind
from gateway.base.cache import Cache
from gateway.base.sealing import Sealer
from gateway.base.tasks import supervise
from gateway.cluster.events import RevocationsChanged
from gateway.cluster.messages import ContactLost, SignInEnded
from gateway.cluster.store import Store, StoreDown
from gateway.cluster.tables import FileTable
from gateway.config.oauth_server import MAX_ACCESS_SECONDS
from gateway.config.settings import Settings
from gateway.protocol.errors import over_limit
from gateway.protocol.messages import Json, encode

USER_SIGN_INS, TENANT_SIGN_INS = 64, 200_000
MAX_RECORD_SIZE = 192 * 1024
MAX_REMEMBERED = 50_000
SWEEP_SECONDS = 6 * 3600
RETRY_SECONDS = 1

_EXPIRY_SIZE = 8
"""A row starts with its expiry, unsealed, so that it is swept away even if its secret is gone."""


class Consent(msgspec.Struct, frozen=True, kw_only=True):
    """What a client has asked for, and its user is shown."""

    client: str
    client_kind: ClientKind
    client_name: str
    redirect_uri: str
    code_challenge: str
    resource: str
    scopes: tuple[str, ...]


class SignIn(msgspec.Struct, frozen=True, kw_only=True):
    """One client that one user is signed in to. Times are seconds since the epoch."""

    version: Literal[1]
    id: str
    issuer: str
    tenant: str
    user: str
    consent: Consent
    scopes: tuple[str, ...]
    """Those that the user was offered when they signed in. No refresh grants any other."""
    claims: Json
    provider_tokens: ProviderTokens
    created: float
    refreshed: float
    expires: float
    generation: int = 0
    """That of the current refresh token. It is 0 until the code has been redeemed."""
    rotations: tuple[float, ...] = ()
    """When each of the latest generations was replaced, ending with the one before the current."""
    rechecks: int = 0
    """How often the provider has confirmed the user since."""
    lock: str = ""
    """Names the attempt that is asking the provider, until `lock_expires`."""
    lock_expires: float = 0


def new_sign_in_id(tenant: str, user: str) -> str:
    return f"{_user_key(tenant, user)}-{secrets.token_hex(8)}"


def id_prefix(tenant: str | None, user: str | None) -> str:
    """Returns how the ids of a user's sign-ins start, or with no user, those of a tenant's."""
    if tenant is None:
        return ""
    return _tenant_key(tenant) if user is None else _user_key(tenant, user)


class SignInStore:
    """The table of sign-ins. Its coroutines raise StoreDown if the table is unavailable."""

    def __init__(self, settings: Settings, store: Store, sealer: Sealer) -> None:
        self._store = store
        self._sealer = sealer
        self._table = store.table("sign-ins") or FileTable(settings.data_dir, "sign-ins")
        self._ended: Cache[str, bool] = Cache(MAX_REMEMBERED)
        self._in_use: Cache[str, bool] = Cache(MAX_REMEMBERED)
        """Those whose access tokens this process may have cached."""
        self._per_tenant: Counter[str] = Counter()
        self._contact_lost = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        store.events.subscribe(SignInEnded, lambda event: self._note_ended(event.sign_in))
        store.events.subscribe(ContactLost, lambda event: self._contact_lost.set())

    def start(self) -> None:
        self._tasks = [
            supervise("sign_in_sweep", self._sweep_periodically),
            supervise("sign_in_ends", self._catch_up_on_ends),
        ]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def has_ended(self, sign_in_id: str) -> bool:
        return bool(self._ended.get(sign_in_id))

    def note_use(self, sign_in_id: str) -> None:
        self._in_use.put(sign_in_id, True, MAX_ACCESS_SECONDS)

    async def get(self, sign_in_id: str) -> SignIn | None:
        return self._open(sign_in_id, await self._table.get(sign_in_id))

    async def update(self, sign_in_id: str, change: Callable[[SignIn], SignIn]) -> SignIn:
        """Applies `change` atomically among replicas. Raises InvalidToken if the sign-in has ended."""
        while True:
            row = await self._table.get(sign_in_id)
            current = self._open(sign_in_id, row)
            if current is None:
                raise ended()
            wanted = change(current)
            if wanted is current or await self._table.swap(sign_in_id, row, self._seal(wanted)):
                return wanted

    async def add(self, sign_in: SignIn) -> None:
        """Past the user's cap, it ends the one that has been idle for longest."""
        tenant_key, user_key = sign_in.id.split("-")[0], _user_key(sign_in.tenant, sign_in.user)
        if self._per_tenant[tenant_key] >= TENANT_SIGN_INS:
            raise over_limit("tenant_sign_ins", SWEEP_SECONDS)
        await self._table.swap(sign_in.id, None, self._seal(sign_in))
        self._per_tenant[tenant_key] += 1
        if len(await self._change_index(user_key, added=sign_in.id)) > USER_SIGN_INS:
            others = [each for each in await self._read_index(user_key) if each.id != sign_in.id]
            others.sort(key=lambda each: (each.generation > 0, each.refreshed), reverse=True)
            for surplus in others[USER_SIGN_INS - 1 :]:
                await self.end(surplus.id)

    async def end(self, sign_in_id: str) -> None:
        """Deletes a sign-in. Every replica then refuses its tokens, and ends their calls and streams."""
        while row := await self._table.get(sign_in_id):
            if await self._table.swap(sign_in_id, row, None):
                self._per_tenant[sign_in_id.split("-")[0]] -= 1
                self._store.publish(SignInEnded(sign_in=sign_in_id))
        await self._change_index(sign_in_id.rpartition("-")[0], removed=sign_in_id)

    async def ids(self) -> list[str]:
        return [key for key in await self._table.keys() if key.count("-") == 2]

    async def of_user(self, tenant: str, user: str) -> list[SignIn]:
        return await self._read_index(_user_key(tenant, user))

    async def _read_index(self, user_key: str) -> list[SignIn]:
        """Returns a user's sign-ins, and drops from the index those that are gone."""
        found, ids = [], (await self._table.get(user_key) or b"").decode().split()
        rows = await self._table.get_many(ids)
        for sign_in_id in ids:
            if sign_in := self._open(sign_in_id, rows.get(sign_in_id)):
                found.append(sign_in)
            else:
                # Otherwise codes that nobody redeems would pile up past the user's cap until the next sweep.
                await self._delete_if_expired(sign_in_id)
                await self._change_index(user_key, removed=sign_in_id)
        return found

    async def _change_index(self, user_key: str, *, added: str = "", removed: str = "") -> list[str]:
        while True:
            row = await self._table.get(user_key)
            ids = [each for each in (*(row or b"").decode().split(), added) if each not in ("", removed)]
            wanted = " ".join(ids).encode() or None
            if wanted == row or await self._table.swap(user_key, row, wanted):
                return ids

    def _note_ended(self, sign_in_id: str) -> None:
        self._ended.put(sign_in_id, True, 24 * 3600)
        self._in_use.discard(sign_in_id)
        self._store.events.emit(RevocationsChanged(only_tokens=True))

    async def _catch_up_on_ends(self) -> None:
        """Looks for sign-ins that have ended, whenever another replica's messages may have been missed."""
        while True:
            await self._contact_lost.wait()
            self._contact_lost.clear()
            try:
                for sign_in_id, _ in self._in_use.items():
                    if await self._table.get(sign_in_id) is None:
                        self._note_ended(sign_in_id)
                # Redis may have been restored from a snapshot that still had these.
                for sign_in_id, _ in self._ended.items():
                    await self.end(sign_in_id)
            except StoreDown:
                self._contact_lost.set()
                await asyncio.sleep(RETRY_SECONDS)

    async def _sweep_periodically(self) -> None:
        while True:
            try:
                await self.sweep()
                await asyncio.sleep(SWEEP_SECONDS)
            except StoreDown:
                await asyncio.sleep(RETRY_SECONDS)

    async def sweep(self) -> None:
        """Deletes the sign-ins that have expired, and counts the rest."""
        keys = await self.ids()
        self._per_tenant = Counter(key.split("-")[0] for key in keys)
        for key in keys:
            if await self._delete_if_expired(key):
                await self._change_index(key.rpartition("-")[0], removed=key)

    async def _delete_if_expired(self, sign_in_id: str) -> bool:
        row = await self._table.get(sign_in_id)
        if row and _has_expired(row) and await self._table.swap(sign_in_id, row, None):
            self._per_tenant[sign_in_id.split("-")[0]] -= 1
            return True
        return False

    def _seal(self, sign_in: SignIn) -> bytes:
        plain = encode(sign_in)
        if len(plain) > MAX_RECORD_SIZE:
            raise InvalidToken(f"the user's claims and tokens take more than {MAX_RECORD_SIZE} bytes")
        expiry = int(sign_in.expires).to_bytes(_EXPIRY_SIZE)
        return expiry + self._sealer.seal(plain, "sign-in record", sign_in.id)

    def _open(self, sign_in_id: str, row: bytes | None) -> SignIn | None:
        if row is None or self.has_ended(sign_in_id):
            return None
        plain = self._sealer.open(row[_EXPIRY_SIZE:], "sign-in record", sign_in_id)
        if plain is None:
            return None
        sign_in = msgspec.json.decode(plain, type=SignIn)
        return sign_in if sign_in.expires > time.time() else None


def ended() -> InvalidToken:
    return InvalidToken("the sign-in has ended or expired", "signed_out")


def _has_expired(row: bytes) -> bool:
    return int.from_bytes(row[:_EXPIRY_SIZE]) < time.time()


def _tenant_key(tenant: str) -> str:
    return sha256(tenant.encode()).hexdigest()[:8]


def _user_key(tenant: str, user: str) -> str:
    """Keys are not sealed, and an id may be an email address, so they hold only hashes."""
    return f"{_tenant_key(tenant)}-{sha256(encode([tenant, user])).hexdigest()[:32]}"
