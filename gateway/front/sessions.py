"""Legacy sessions: kept in the store, so that any replica can serve them.

Whatever concerns a session goes out as an event, and the replica that holds the stream, the question
or the call acts on it.
"""

import asyncio
import secrets
import time
from contextlib import suppress

import msgspec

from gateway.base.principal import Principal
from gateway.base.tasks import spawn
from gateway.pipeline.request import Request
from gateway.pipeline.runtime import Runtime
from gateway.pipeline.subscriptions import Listener
from gateway.protocol.errors import INVALID_REQUEST, Refusal, RpcError
from gateway.protocol.messages import Json, encode
from gateway.store.interface import LOST, StoreDown
from gateway.store.shelves import put_within
from gateway.telemetry.metrics import SESSIONS

RENEW_SECONDS = 60
"""A replica trusts its copy of a session for this long, or a tenth of `session_idle` if that is less."""


class Agreement(msgspec.Struct):
    """What is stored of a session."""

    version: str
    capabilities: Json
    log_level: str = "info"
    subscriptions: set[str] = set()


class Session:
    __slots__ = ("agreement", "answers", "calls", "epoch", "id", "listener", "renew_at", "stream", "user")

    def __init__(self, session_id: str, user: Principal, agreement: Agreement) -> None:
        self.id = session_id
        self.user = user
        self.agreement = agreement
        self.renew_at = 0.0
        """Zero while events may have been missed."""
        self.epoch: str | None = None
        """The store's, when it was last known to hold this session."""
        self.calls: set[Request] = set()
        self.answers: dict[str, asyncio.Future[Json | None]] = {}
        self.listener: Listener | None = None
        """Holds the subscriptions: that of the GET stream, or a stand-in until there is one."""
        self.stream = ""
        """Names the GET stream, if this replica has it."""

    def deliver(self, message: Json) -> bool:
        """A message that belongs to no call."""
        if self.stream and self.listener:
            return self.listener.request.notify(message)
        return any(call.notify(message) for call in self.calls)

    def stop_listening(self) -> None:
        if self.listener:
            self.listener.close()
        self.listener, self.stream = None, ""


def unknown_session() -> Refusal:
    return Refusal(
        "session", "Unknown session. Begin again with initialize.", code=INVALID_REQUEST, status=404
    )


class Sessions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._known: dict[str, Session] = {}
        runtime.store.subscribe("session", self._apply)
        runtime.store.subscribe(LOST, self._doubt)
        SESSIONS.set_function(lambda: len(self._known))

    @staticmethod
    def new_id() -> str:
        return secrets.token_urlsafe(24)

    async def begin(self, session_id: str, user: Principal, agreement: Agreement) -> None:
        session = Session(session_id, user, agreement)
        await self.save(session)
        self._known[session_id] = session

    async def find(self, session_id: str, user: Principal) -> Session:
        session = self._known.get(session_id)
        if session and (session.user.user != user.user or session.user.tenant != user.tenant):
            raise unknown_session()
        if session and session.renew_at > time.monotonic():
            return session
        try:
            return await self._renew(session_id, user, session)
        except StoreDown:
            if session is None:
                raise
            return session

    async def _renew(self, session_id: str, user: Principal, known: Session | None) -> Session:
        store = self._runtime.store
        sealed = await store.get(self._shelves(user)[-1][0], session_id[:64])
        if plain := self._runtime.sealer.open(sealed or b"", "session", user.key, session_id):
            agreement = msgspec.json.decode(plain, type=Agreement)
            known = self._known.setdefault(session_id, Session(session_id, user, agreement))
            known.epoch = store.epoch
            if not known.renew_at:
                self._catch_up(known, agreement)
        elif known is None:
            raise unknown_session()
        elif known.epoch == store.epoch:  # Otherwise the store has lost it, and our copy puts it back.
            self._apply({"session": session_id, "end": True})
            raise unknown_session()
        await self.save(known)
        return known

    def _catch_up(self, session: Session, stored: Agreement) -> None:
        ours = session.agreement
        ours.log_level = stored.log_level
        for uri in stored.subscriptions ^ ours.subscriptions:
            self._apply(
                {"session": session.id, "unsubscribe" if uri in ours.subscriptions else "subscribe": uri}
            )

    async def save(self, session: Session) -> None:
        runtime, idle = self._runtime, self._runtime.limits_of(session.user.tenant).session_idle
        trusted = min(RENEW_SECONDS, idle / 10)
        session.renew_at = time.monotonic() + trusted
        sealed = runtime.sealer.seal(encode(session.agreement), "session", session.user.key, session.id)
        # Only renewed where it was held: another replica may have ended it a moment ago.
        shelves, renew = self._shelves(session.user), session.epoch == runtime.store.epoch
        for evicted in await put_within(runtime.store, shelves, session.id, sealed, idle + trusted, renew):
            self.announce(evicted, end=True)
        session.epoch = runtime.store.epoch

    async def amend(self, session: Session, **change: object) -> Json:
        """Returns the empty result with which such a request is answered."""
        self.announce(session.id, **change)
        await self.save(session)
        return {}

    async def end(self, session: Session) -> None:
        user_shelf, tenant_shelf = (shelf for shelf, _ in self._shelves(session.user))
        await self._runtime.store.delete(tenant_shelf, session.id)
        self.announce(session.id, end=True)
        await self._runtime.store.delete(user_shelf, session.id)

    def _shelves(self, user: Principal) -> list[tuple[str, int]]:
        limits = self._runtime.limits_of(user.tenant)
        return [
            (f"sessions/user/{user.key}", limits.user_sessions),
            (f"sessions/tenant/{user.tenant}", limits.tenant_sessions),
        ]

    def announce(self, session_id: str, **event: object) -> None:
        self._runtime.store.publish("session", {"session": session_id, **event})

    def _doubt(self, event: Json) -> None:
        for session in self._known.values():
            session.renew_at = 0

    def _apply(self, event: Json) -> None:
        if "end" in event:
            for upstream in self._runtime.upstreams.values():
                if upstream.settings.isolation == "session":
                    upstream.backend.stop_where(
                        lambda owner: owner.session == event["session"], "session_ended"
                    )
        session = self._known.get(event["session"])
        if session is None:
            return
        match event:
            case {"deliver": message}:
                session.deliver(message)
            case {"answer": {"id": str(asked)} as answer} if asked in session.answers:
                session.answers.pop(asked).set_result(answer)
            case {"cancel": request_id}:
                for call in [call for call in session.calls if call.id == request_id]:
                    call.cancel()
            case {"log_level": level}:
                session.agreement.log_level = level
            case {"subscribe": uri}:
                session.agreement.subscriptions.add(uri)
                if session.listener:
                    spawn(rewatch(session.listener, uri))
            case {"unsubscribe": uri}:
                session.agreement.subscriptions.discard(uri)
                if session.listener:
                    session.listener.unwatch(uri)
            case {"stream": stream} if stream != session.stream:
                session.stop_listening()
            case {"end": _}:
                del self._known[session.id]
                session.stop_listening()
                for call in list(session.calls):
                    call.interrupt(unknown_session())

    async def tend(self) -> None:
        """A session with a call or a stream is not idle. Of the others the store's copy is enough."""
        while True:
            runtime = self._runtime
            shortest = min(
                runtime.limits_of(tenant).session_idle for tenant in ("", *runtime.settings.tenants)
            )
            await asyncio.sleep(min(5, shortest / 10))
            for session in [each for each in self._known.values() if each.renew_at < time.monotonic()]:
                if session.calls or session.stream or not session.renew_at:
                    with suppress(Refusal):
                        await self.find(session.id, session.user)
                elif self._known.pop(session.id, None):
                    session.stop_listening()


async def rewatch(listener: Listener, uri: str) -> None:
    """For a subscription that was granted earlier, and so has nobody to report a failure to."""
    with suppress(RpcError):
        await listener.watch_resource(uri, persist=True)
