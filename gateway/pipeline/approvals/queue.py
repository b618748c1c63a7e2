"""Keeps the calls that wait for a decision: sealed, in the data folder or on Redis.

Every change is a compare-and-swap, so two replicas cannot both use one approval, or overwrite a denial.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from gateway.auth.tokens.authenticator import Authenticator
from gateway.base.principal import Principal
from gateway.base.sealing import Sealer
from gateway.cluster.messages import ApprovalChanged
from gateway.cluster.store import Store, StoreDown, Table
from gateway.cluster.tables import FileTable
from gateway.pipeline.approvals.announcing import Announcer
from gateway.pipeline.approvals.records import ApprovalRequest, OwnConfirmation, Vote
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import OVER_LIMIT, Failure, Refusal

USER_REQUESTS, TENANT_REQUESTS, ALL_REQUESTS = 16, 512, 4096
MAX_ARGUMENTS_SIZE = 64 * 2**10
"""Bytes of one call's arguments, as they are shown."""
POLL_SECONDS = 2
"""A waiting call is told of each change. It also looks this often, in case that message was lost."""
SWEEP_SECONDS = 60
BATCH_SIZE = 32
"""Requests that are read at once, and then opened with no turn for other calls."""


class ApprovalQueue:
    """Its coroutines raise StoreDown while the table cannot be used. Nothing is then approved."""

    def __init__(
        self,
        config: LiveConfig,
        store: Store,
        sealer: Sealer,
        authenticator: Authenticator,
        announcer: Announcer,
    ) -> None:
        self._config = config
        self._store = store
        self._table: Table = store.table("approvals") or FileTable(config.settings.data_dir, "approvals")
        self._sealer = sealer
        self._authenticator = authenticator
        self._announcer = announcer
        self._adding = asyncio.Lock()
        self._waiters: dict[asyncio.Event, str] = {}
        """The id of the request that each waiting call waits for."""
        self._expiries: dict[str, float] = {}
        """By key. It spares a sweep reading the requests that are known to be live."""
        store.events.subscribe(ApprovalChanged, self._wake)

    def link(self, request: ApprovalRequest) -> str:
        """The page of a request. Knowing this address grants nothing."""
        return f"{self._config.settings.url.rstrip('/')}/approvals/{request.id}"

    # What a call does.

    async def find_call(self, caller: Principal, fingerprint: str) -> ApprovalRequest | None:
        """Two replicas may each have added the same call. One that has been decided then comes first."""
        same = [each for each in await self._under(_user_prefix(caller)) if each.fingerprint == fingerprint]
        order = ("denied", "approved", "pending", "confirming")
        return min(same, key=lambda each: order.index(each.status), default=None)

    async def add(self, request: ApprovalRequest) -> ApprovalRequest:
        """Returns the request, or else the one that the queue already has for the same call."""
        async with self._adding:
            if existing := await self.find_call(request.caller, request.fingerprint):
                return existing
            await self._require_room(request.caller)
            await self._table.swap(_key(request), None, self._sealed(request))
        self._announce_if_new(None, request)
        return request

    async def note_confirmation(
        self, request: ApprovalRequest, own: OwnConfirmation, reasons: tuple[str, ...]
    ) -> ApprovalRequest | None:
        """A call may come to need its user's confirmation after it was added, as when a flow rule applies."""
        return await self._update(_key(request), lambda old: old.with_confirmation(own, reasons))

    async def remove(self, request: ApprovalRequest) -> bool:
        """Removes it if it is unchanged. Of several callers one gets True, so an approval serves once."""
        key = _key(request)
        sealed, current = await self._read(key)
        if current != request or not await self._table.swap(key, sealed, None):
            return False
        self._store.publish(ApprovalChanged(id=request.id))
        return True

    async def wait_for_decision(self, request: ApprovalRequest, seconds: float) -> ApprovalRequest | None:
        """Returns the request as it is once it has been decided, or the time is up. None if it has gone."""
        changed, deadline = asyncio.Event(), time.monotonic() + seconds
        self._waiters[changed] = request.id
        try:
            while True:
                changed.clear()
                _, current = await self._read(_key(request))
                left = deadline - time.monotonic()
                if current is None or current.status in ("approved", "denied") or left <= 0:
                    return current
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(left, POLL_SECONDS)):
                        await changed.wait()
        finally:
            del self._waiters[changed]

    def _wake(self, event: ApprovalChanged) -> None:
        for changed, request_id in self._waiters.items():
            if request_id == event.id:
                changed.set()

    # What people do.

    async def get(self, request_id: str) -> ApprovalRequest | None:
        for key in await self._table.keys():
            if key.rpartition(":")[2] == request_id:
                return (await self._read(key))[1]
        return None

    async def of_tenant(self, tenant: str | None) -> list[ApprovalRequest]:
        """Oldest first. None stands for all tenants."""
        return await self._under("" if tenant is None else _tenant_prefix(tenant))

    async def seen_by(self, person: Principal) -> list[ApprovalRequest]:
        """Returns a signed-in person's own requests, and those of which they are an approver."""
        return [each for each in await self.of_tenant(person.tenant) if each.may_be_seen_by(person)]

    async def decide(
        self, request: ApprovalRequest, person: Principal, says_yes: bool, *, is_operator: bool = False
    ) -> ApprovalRequest:
        """Records a yes or a no, or raises Refusal. An operator stands for all approvers, but not the caller.

        Until the call has been made, a no also takes back an approval.
        """
        vote = Vote(person=person.without_rights(), time=time.time())

        def decided(old: ApprovalRequest) -> ApprovalRequest:
            if not (is_operator or old.may_be_seen_by(person)):
                raise no_such_request()
            if old.denial:
                raise _conflict("This call has already been denied.")
            if not says_yes:
                return replace(old, denial=vote)
            if old.status == "approved":
                raise _conflict("This call has already been approved.")
            renewed = replace(old, expires=vote.time + old.within)
            if is_operator:
                if old.awaits_caller:
                    raise _conflict("This call waits for its own user, and nobody else can confirm it.")
                covers = old.unmet()
            elif not old.waits_for(person):
                raise Refusal("not_approver", "This call needs the approval of someone else.", status=403)
            elif old.awaits_caller:
                return replace(renewed, awaits_caller=False, confirmed_in="browser")
            else:
                covers = old.positions_of(person)
            return replace(renewed, approvals=(*old.approvals, replace(vote, covers=tuple(covers))))

        result = await self._update(_key(request), decided)
        if result is None:
            raise no_such_request()
        return result

    # Storage.

    async def sweep_forever(self) -> None:
        """Deletes expired requests, so that their arguments are not kept."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            with suppress(StoreDown):  # The store reports its own outages.
                await self._live_keys()

    async def _live_keys(self) -> list[str]:
        keys, now = await self._table.keys(), time.time()
        expiries = {key: self._expiries[key] for key in keys if self._expiries.get(key, 0) > now}
        others = await self._read_many([key for key in keys if key not in expiries])
        self._expiries = expiries | {key: request.expires for key, request in others.items()}
        return list(self._expiries)

    async def _require_room(self, caller: Principal) -> None:
        """Nothing is evicted: a flood of calls must not push out one that an approver is reading."""
        keys = await self._live_keys()
        bounds = (
            (_user_prefix(caller), USER_REQUESTS, "this user"),
            (_tenant_prefix(caller.tenant), TENANT_REQUESTS, "this organization"),
            ("", ALL_REQUESTS, "this gateway"),
        )
        for prefix, bound, whose in bounds:
            if sum(key.startswith(prefix) for key in keys) >= bound:
                raise Failure(
                    "approval_queue",
                    f"This call needs approval, but {whose} already has {bound} calls in the approval queue. "
                    "It was not made. Try again when some of them have been made or have expired.",
                    code=OVER_LIMIT,
                )

    async def _under(self, prefix: str) -> list[ApprovalRequest]:
        found = await self._read_many([key for key in await self._table.keys() if key.startswith(prefix)])
        return sorted(found.values(), key=lambda each: each.created)

    async def _read_many(self, keys: list[str]) -> dict[str, ApprovalRequest]:
        found = {}
        for start in range(0, len(keys), BATCH_SIZE):
            for key, sealed in (await self._table.get_many(keys[start : start + BATCH_SIZE])).items():
                if request := (await self._open(key, sealed))[1]:
                    found[key] = request
        return found

    async def _update(
        self, key: str, change: Callable[[ApprovalRequest], ApprovalRequest]
    ) -> ApprovalRequest | None:
        while True:
            sealed, old = await self._read(key)
            if old is None:
                return None
            new = change(old)
            if new == old:
                return old
            if await self._table.swap(key, sealed, self._sealed(new)):
                self._store.publish(ApprovalChanged(id=new.id))
                self._announce_if_new(old, new)
                return new

    def _announce_if_new(self, old: ApprovalRequest | None, new: ApprovalRequest) -> None:
        if new.status == "pending" and (old is None or old.status != "pending"):
            self._announcer.announce(new, self.link(new))

    def _sealed(self, request: ApprovalRequest) -> bytes:
        plain = msgspec.json.encode(replace(request, epoch=self._store.epoch))
        return self._sealer.seal(plain, "approval", _key(request))

    async def _read(self, key: str) -> tuple[bytes | None, ApprovalRequest | None]:
        return await self._open(key, await self._table.get(key))

    async def _open(self, key: str, sealed: bytes | None) -> tuple[bytes | None, ApprovalRequest | None]:
        """Returns the stored value, and the request as it counts now. One that has ended is deleted."""
        if sealed is None:
            return None, None
        request = None
        if plain := self._sealer.open(sealed, "approval", key):
            try:
                request = msgspec.json.decode(plain, type=ApprovalRequest)
            except ValueError:  # A later release has written it, and its replicas still use it.
                return sealed, None
        was_revoked = self._authenticator.was_revoked_since
        if request is None or request.expires <= time.time() or was_revoked(request.caller, request.created):
            await self._table.swap(key, sealed, None)
            return None, None
        if request.epoch != self._store.epoch:
            # Redis may have come back from a snapshot that was taken before this approval was used.
            awaits_caller = request.awaits_caller or request.confirmed_in == "browser"
            request = replace(request, approvals=(), confirmed_in="", awaits_caller=awaits_caller)
        valid = tuple(vote for vote in request.approvals if not was_revoked(vote.person, vote.time))
        return sealed, replace(request, approvals=valid, epoch=self._store.epoch)


def new_request_id() -> str:
    return secrets.token_hex(8)


def no_such_request() -> Refusal:
    """Someone who may not see a request is told the same as if it did not exist."""
    message = "There is no such call for you to decide. It may have been made already, or have expired."
    return Refusal("not_found", message, status=404)


def _conflict(message: str) -> Refusal:
    return Refusal("already_decided", message, status=409)


def _tenant_prefix(tenant: str) -> str:
    return f"{sha256(tenant.encode()).hexdigest()[:16]}:"


def _user_prefix(caller: Principal) -> str:
    return f"{_tenant_prefix(caller.tenant)}{sha256(caller.key.encode()).hexdigest()[:16]}:"


def _key(request: ApprovalRequest) -> str:
    return _user_prefix(request.caller) + request.id
