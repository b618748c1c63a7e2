"""Legacy sessions are kept in the store, so that any replica can serve them.

Whatever concerns a session is published as a message, and the replica that holds the stream, the question
or the call acts on it. A change to what is stored is first made in the store, by compare-and-swap, so
that two replicas cannot overwrite each other's.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

import msgspec

from gateway.base.principal import Principal
from gateway.base.sealing import Sealer
from gateway.base.tasks import FAILURES, spawn
from gateway.clients.legacy.session import Session, SessionState, unknown_session
from gateway.cluster.caps import put_within
from gateway.cluster.messages import (
    ContactLost,
    LogLevelSet,
    ResourceSubscribed,
    ResourceUnsubscribed,
    SessionAnswer,
    SessionCancellation,
    SessionChange,
    SessionEnded,
    SessionNotification,
    SessionStreamOpened,
)
from gateway.cluster.store import Store, StoreDown
from gateway.pipeline.streams import ClientStream
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import Refusal, RpcError
from gateway.protocol.messages import decode, encode

log = logging.getLogger(__name__)

RENEW_SECONDS = 60
"""A replica trusts its copy of a session for this long, or a tenth of `session_idle` if that is less."""


class Sessions:
    """Finds, changes and ends sessions, and keeps this replica's copies in step with the store."""

    def __init__(self, config: LiveConfig, store: Store, sealer: Sealer) -> None:
        self._config = config
        self._store = store
        self._sealer = sealer
        self._known: dict[str, Session] = {}
        for change in (LogLevelSet, ResourceSubscribed, ResourceUnsubscribed):
            store.events.subscribe(change, self._on_change)
        store.events.subscribe(SessionNotification, self._on_notification)
        store.events.subscribe(SessionAnswer, self._on_answer)
        store.events.subscribe(SessionCancellation, self._on_cancellation)
        store.events.subscribe(SessionStreamOpened, self._on_stream_opened)
        store.events.subscribe(SessionEnded, self._on_ended)
        store.events.subscribe(ContactLost, self._on_contact_lost)

    def count(self) -> int:
        return len(self._known)

    def new(self, user: Principal, state: SessionState) -> Session:
        """No request can find it until `begin` has stored it."""
        return Session(secrets.token_urlsafe(24), user, state, self._store)

    async def begin(self, session: Session) -> None:
        await self.save(session)
        self._known[session.id] = session

    async def find(self, session_id: str, user: Principal) -> Session:
        session = self._known.get(session_id)
        if session and not _is_same_caller(session.user, user):
            raise unknown_session()
        if session and session.renew_at > time.monotonic():
            return session
        try:
            return await self._renew(session_id, user, session)
        except StoreDown:
            if session is None:
                raise
            return session

    async def save(self, session: Session) -> None:
        """Stores a session that the store has not held, and otherwise only extends its life."""
        idle = self._config.limits_of(session.user.tenant).session_idle
        trusted = min(RENEW_SECONDS, idle / 10)
        session.renew_at = time.monotonic() + trusted
        sealed = self._seal(session, session.state)
        # Where it was held it is only renewed, since another replica may have ended it a moment ago.
        caps, renew = self._caps(session.user), session.epoch == self._store.epoch
        for evicted in await put_within(self._store, caps, session.id, sealed, idle + trusted, renew):
            self._store.publish(SessionEnded(session=evicted))
        session.epoch = self._store.epoch

    async def amend(self, session: Session, change: SessionChange) -> None:
        # A change that is stored must be published, even if its request is cancelled in between.
        await asyncio.shield(self._amend(session, change))

    async def end(self, session: Session) -> None:
        await self._store.delete(_tenant_namespace(session.user), session.id)
        self._store.publish(SessionEnded(session=session.id))
        await self._store.delete(_user_namespace(session.user), session.id)

    async def renew_busy_sessions(self) -> None:
        """Runs for ever. A session with a call or a stream is not idle. Copies of idle ones are dropped."""
        while True:
            tenants = ("", *self._config.settings.tenants)
            shortest = min(self._config.limits_of(tenant).session_idle for tenant in tenants)
            await asyncio.sleep(min(5, shortest / 10))
            for session in [each for each in self._known.values() if each.renew_at < time.monotonic()]:
                try:
                    await self._renew_or_forget(session)
                except Exception:
                    FAILURES.labels("sessions").inc()
                    log.exception("a client's session could not be renewed, which is a bug")

    async def _renew_or_forget(self, session: Session) -> None:
        if session.calls or session.stream_id or not session.renew_at:
            with suppress(Refusal):
                await self.find(session.id, session.user)
        elif self._known.pop(session.id, None):
            session.close_stream()

    async def _renew(self, session_id: str, user: Principal, known: Session | None) -> Session:
        sealed, state = await self._read(session_id, user)
        if state:
            known = self._known.setdefault(session_id, Session(session_id, user, state, self._store))
            known.epoch = self._store.epoch
            if not known.renew_at:
                self._catch_up(known, state)
            # It is sealed again to outlast a rotation of the secret. If another write wins, that did so too.
            await self._replace(known, sealed, state)
        elif known is None:
            raise unknown_session()
        elif known.epoch == self._store.epoch:  # Otherwise the store has lost it, and our copy puts it back.
            self._store.events.emit(SessionEnded(session=session_id))
            raise unknown_session()
        await self.save(known)
        return known

    async def _amend(self, session: Session, change: SessionChange) -> None:
        async with session.amending:
            while True:
                sealed, state = await self._read(session.id, session.user)
                if state is None:
                    await self._renew(session.id, session.user, session)  # It is put back, or it has ended.
                elif not state.apply(change):
                    self._catch_up(session, state)
                    return
                elif await self._replace(session, sealed, state):
                    self._store.publish(msgspec.structs.replace(change, stored=True))
                    return

    async def _read(self, session_id: str, user: Principal) -> tuple[bytes, SessionState | None]:
        """The stored value, and what it holds if it is this user's session."""
        sealed = await self._store.get(_tenant_namespace(user), session_id[:64]) or b""
        plain = self._sealer.open(sealed, "session", user.key_at_endpoint, session_id)
        return sealed, msgspec.convert(decode(plain), SessionState) if plain else None

    def _seal(self, session: Session, state: SessionState) -> bytes:
        return self._sealer.seal(encode(state), "session", session.user.key_at_endpoint, session.id)

    async def _replace(self, session: Session, old: bytes, state: SessionState) -> bool:
        return await self._store.replace(
            _tenant_namespace(session.user), session.id, old, self._seal(session, state)
        )

    def _caps(self, user: Principal) -> list[tuple[str, int]]:
        limits = self._config.limits_for(user)
        return [
            (_user_namespace(user), limits.user_sessions),
            (_tenant_namespace(user), limits.tenant_sessions),
        ]

    async def _reread(self, session: Session) -> None:
        """Two replicas' changes may arrive in either order. The store knows which came last."""
        with suppress(StoreDown):  # Every session is read again after an outage.
            _, state = await self._read(session.id, session.user)
            if state:
                self._catch_up(session, state)

    def _catch_up(self, session: Session, stored: SessionState) -> None:
        ours = session.state
        ours.log_level = stored.log_level
        for uri in ours.subscriptions - stored.subscriptions:
            self._on_change(ResourceUnsubscribed(session=session.id, uri=uri))
        for uri in stored.subscriptions - ours.subscriptions:
            self._on_change(ResourceSubscribed(session=session.id, uri=uri))

    def _on_change(self, change: SessionChange) -> None:
        session = self._known.get(change.session)
        if session is None:
            return
        session.state.apply(change)
        if change.stored:
            spawn(self._reread(session))
        if session.stream and isinstance(change, ResourceSubscribed):
            spawn(_watch_if_subscribed(session, change.uri))
        elif session.stream and isinstance(change, ResourceUnsubscribed):
            session.stream.unwatch(change.uri)

    def _on_notification(self, message: SessionNotification) -> None:
        if session := self._known.get(message.session):
            session.deliver(message.notification)

    def _on_answer(self, message: SessionAnswer) -> None:
        session = self._known.get(message.session)
        if session and (waiting := session.answers.pop(message.answer["id"], None)):
            waiting.set_result(message.answer)

    def _on_cancellation(self, message: SessionCancellation) -> None:
        if session := self._known.get(message.session):
            for call in [call for call in session.calls if call.id == message.request_id]:
                call.control.cancel()

    def _on_stream_opened(self, message: SessionStreamOpened) -> None:
        session = self._known.get(message.session)
        if session and session.stream_id != message.stream_id:
            session.close_stream()

    def _on_ended(self, message: SessionEnded) -> None:
        if session := self._known.pop(message.session, None):
            session.close_stream()
            for call in list(session.calls):
                call.control.interrupt(unknown_session())

    def _on_contact_lost(self, event: ContactLost) -> None:
        for session in self._known.values():
            session.renew_at = 0


def _is_same_caller(one: Principal, other: Principal) -> bool:
    return one.user == other.user and one.tenant == other.tenant and one.endpoint == other.endpoint


def _user_namespace(user: Principal) -> str:
    """It only counts a user's sessions."""
    return f"sessions/user/{user.key}"


def _tenant_namespace(user: Principal) -> str:
    """It holds the sessions themselves."""
    return f"sessions/tenant/{user.tenant}"


async def _watch_if_subscribed(session: Session, uri: str) -> None:
    if stream := session.stream:
        await watch_again(stream, uri)
        if uri not in session.state.subscriptions:  # An unsubscription has overtaken it.
            stream.unwatch(uri)


async def watch_again(stream: ClientStream, uri: str) -> None:
    """For a subscription that was granted earlier, and so has no request to report a failure to."""
    with suppress(RpcError):
        await stream.watch_resource(uri, persist=True)
