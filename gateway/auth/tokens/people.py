"""The record of who has called the gateway, by which commands find a user from an id or a name.

It is shown to operators and never decides access. A call only adds its caller to a dictionary; a
background task does the writing. The record is a table in the data folder or, sealed, on Redis.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Literal

import msgspec

from gateway.base.cache import Cache
from gateway.base.claims import pack_claims, unpack_claims
from gateway.base.principal import Principal
from gateway.cluster.opening import make_sealer
from gateway.cluster.store import Store, StoreDown
from gateway.cluster.tables import FileTable, SealedTable
from gateway.config.settings import Settings
from gateway.output.redaction.secret_names import is_secret, meaning_of

MAX_PEOPLE = 50_000
MAX_RECORD_SIZE = 10 * 1024
"""A larger record loses all its claims, and then all its groups and scopes. A part would mislead."""
MAX_CLIENTS = 8
SAVE_SECONDS = 0.25
REFRESH_SECONDS = 60
"""A user whose token says nothing new is written at most this often."""
BATCH_SIZE = 200

log = logging.getLogger(__name__)


class Person(msgspec.Struct, frozen=True, kw_only=True):
    """A user, as their latest token described them."""

    version: Literal[1]
    tenant: str
    user: str
    name: str = ""
    groups: frozenset[str] | None = None
    """None if they are not known. The same goes for `scopes` and `claims`."""
    scopes: frozenset[str] | None = None
    claims: str | None = None
    """As in `Principal.claims`, less any that hold a credential."""
    clients: tuple[str, ...] = ()
    """The OAuth clients that they have used, the latest first."""
    last_call: float = 0
    """Seconds since the epoch."""


class People:
    """Reads and writes the record. Its coroutines raise StoreDown if the table cannot be used."""

    def __init__(self, settings: Settings, store: Store) -> None:
        shared = store.table("people")
        self._table = (
            SealedTable(shared, make_sealer(settings), "people")
            if shared
            else FileTable(settings.data_dir, "people")
        )

    async def get(self, tenant: str, user: str) -> Person | None:
        key = _key(tenant, user)
        return (await self._read([key])).get(key)

    async def find(self, tenant: str, id_or_name: str) -> list[Person]:
        """Returns the user with this id or, if there is none, all who have this name in any letter case."""
        if by_id := await self.get(tenant, id_or_name):
            return [by_id]
        name = id_or_name.casefold()
        return [person for person in await self.everyone(tenant) if person.name.casefold() == name]

    async def everyone(self, tenant: str | None = None) -> list[Person]:
        prefix = "" if tenant is None else _digest(tenant)
        keys = [key for key in await self._table.keys() if key.startswith(prefix)]
        return list((await self._read(keys)).values())

    async def save(self, calls: Sequence[tuple[Principal, float]]) -> int:
        """Takes callers and the times of their calls, oldest first. Returns how many of them are new."""
        keys = [_key(caller.tenant, caller.user) for caller, _ in calls]
        people = await self._read(keys)
        known = len(people)
        for key, (caller, when) in zip(keys, calls, strict=True):
            people[key] = _updated(people.get(key), caller, when)
        await self._table.put_many({key: _encoded(person) for key, person in people.items()})
        return len(people) - known

    async def prune(self) -> int:
        """Enforces the bound, and returns how many more people fit.

        The largest tenant loses the users who have not called for longest. So a tenant that invents
        users cannot push out those of a smaller one.
        """
        by_tenant: dict[str, list[str]] = defaultdict(list)
        for key in await self._table.keys():
            by_tenant[key.partition(":")[0]].append(key)
        count = sum(map(len, by_tenant.values()))
        if count <= MAX_PEOPLE:
            return MAX_PEOPLE - count
        # Making some room at once spares the next newcomers this work.
        target = MAX_PEOPLE * 9 // 10
        for keys, excess in _shares_to_drop(list(by_tenant.values()), target):
            last_calls = dict.fromkeys(keys, 0.0)
            for batch in _batches(keys):
                last_calls |= {key: person.last_call for key, person in (await self._read(batch)).items()}
            for batch in _batches(sorted(keys, key=last_calls.__getitem__)[:excess]):
                await self._table.put_many(dict.fromkeys(batch))
        return MAX_PEOPLE - target

    async def _read(self, keys: list[str]) -> dict[str, Person]:
        people = {}
        for batch in _batches(keys):
            for key, value in (await self._table.get_many(batch)).items():
                try:
                    people[key] = msgspec.json.decode(value, type=Person)
                except ValueError:
                    continue  # The user's next call replaces a damaged record.
        return people


class CallerRecorder:
    """Collects the callers of a running gateway, and saves them in the background."""

    def __init__(self, people: People) -> None:
        self.recent: dict[Principal, None] = {}
        """Each call adds its caller here. It is a dictionary because that keeps their order."""
        self._people = people
        self._unsaved: dict[Principal, float] = {}
        self._saved: Cache[Principal, bool] = Cache(MAX_PEOPLE)
        self._room = 0
        self._next_count = 0.0
        self._failing = False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        """Callers that cannot be saved now are kept for the next attempt, up to the record's own bound."""
        recent, self.recent = self.recent, {}
        for caller in recent:
            # Without these two, a client that gets a new token for each call would cause a write each time.
            caller = msgspec.structs.replace(caller, token_id="", expires=0)
            self._unsaved.pop(caller, None)
            if not self._saved.get(caller) and len(self._unsaved) < MAX_PEOPLE:
                self._unsaved[caller] = time.time()
        try:
            await self._save()
        except StoreDown as error:
            if not self._failing:
                log.warning(
                    "cannot update the record of people, so commands may not know new users by name: %s",
                    error.detail or "Redis is unavailable",
                )
            self._failing = True
        else:
            self._failing = False

    async def _save(self) -> None:
        calls = list(self._unsaved.items())
        for start in range(0, len(calls), BATCH_SIZE):
            batch = calls[start : start + BATCH_SIZE]
            added = await self._people.save(batch)
            for caller, _ in batch:
                self._unsaved.pop(caller, None)
                self._saved.put(caller, True, REFRESH_SECONDS)
            self._room -= added
            # Other replicas add people too, so the count is not trusted for long.
            if self._room < 0 or (added and time.monotonic() > self._next_count):
                self._room = await self._people.prune()
                self._next_count = time.monotonic() + REFRESH_SECONDS


def claims_without_secrets(caller: Principal) -> str:
    """Returns the caller's claims, to be stored or shown. Some providers put a user's API keys in tokens."""
    claims = unpack_claims(caller.claims)
    secret = frozenset(name for name, value in claims.items() if _holds_secret(name, value))
    return pack_claims(claims, secret) if secret else caller.claims


def _holds_secret(name: str, value: object) -> bool:
    if isinstance(value, dict):
        return any(_holds_secret(key, item) for key, item in value.items())
    if isinstance(value, list):
        return any(_holds_secret(name, item) for item in value)
    return isinstance(value, str) and is_secret(name, value, meaning_of(name))


def _updated(earlier: Person | None, caller: Principal, when: float) -> Person:
    # Not every token of a user holds the name: that depends on the scopes that its client asked for.
    name = caller.name or (earlier.name if earlier else "")
    clients = dict.fromkeys([caller.client, *(earlier.clients if earlier else ())])
    return Person(
        version=1,
        tenant=caller.tenant,
        user=caller.user,
        name=name,
        groups=caller.groups,
        scopes=caller.scopes,
        claims=claims_without_secrets(caller),
        clients=tuple(filter(None, clients))[:MAX_CLIENTS],
        last_call=when,
    )


def _encoded(person: Person) -> bytes:
    value = msgspec.json.encode(person)
    if len(value) > MAX_RECORD_SIZE:
        person = msgspec.structs.replace(person, claims=None)
        value = msgspec.json.encode(person)
    if len(value) > MAX_RECORD_SIZE:
        shorter = msgspec.structs.replace(person, groups=None, scopes=None, clients=person.clients[:1])
        return msgspec.json.encode(shorter)
    return value


def _shares_to_drop(tenants: list[list[str]], target: int) -> Iterator[tuple[list[str], int]]:
    """Divides `target` places evenly. Yields the keys of each tenant that has too many, and the excess."""
    for position, keys in enumerate(sorted(tenants, key=len)):
        kept = min(len(keys), target // (len(tenants) - position))
        target -= kept
        if kept < len(keys):
            yield keys, len(keys) - kept


def _batches(keys: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(keys), BATCH_SIZE):
        yield keys[start : start + BATCH_SIZE]


def _key(tenant: str, user: str) -> str:
    """Keys are not sealed, and an id may be an email address, so they hold only hashes."""
    return f"{_digest(tenant)}:{_digest(user)}"


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
