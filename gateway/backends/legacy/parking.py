"""Holds a legacy backend's calls while they wait for the user's answer. Such a call is "parked"."""

import asyncio
import secrets
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from gateway.backends.call import Call
from gateway.backends.connection import PendingRequest
from gateway.base.principal import Principal
from gateway.base.timers import Bucket, timers
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import Json, notification
from gateway.protocol.questions import WITHDRAWN
from gateway.telemetry.metrics import PARKED_CALLS
from gateway.workers.unparsed import size_of

GATHER_SECONDS = 0.05
"""Questions that follow each other this closely share one result."""
MAX_BACKLOG = 64
MAX_BACKLOG_LINE = 16 * 2**10


class InteractiveCall(PendingRequest, kw_only=True):
    """A call during which the backend may ask questions. It can outlast the request that began it."""

    continue_with: Callable[["InteractiveCall", Call], Awaitable[Json]]
    questions: dict[str, Json] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """The backend's unanswered requests, by the key that the client sees."""
    questions_asked: int = 0
    guessed: bool = False
    """Whether a question that named no call was assigned to this one, while others were open."""
    parked: bool = False
    on_ended_while_parked: Callable[["InteractiveCall"], None] | None = None
    """The router sets it when it guesses, to put the guess right."""
    backlog: deque[Json] | None = None
    """The notifications that came while it was parked and no client was listening."""
    resumed_at: float = msgspec.field(default_factory=time.monotonic)
    release: Callable[[], None] | None = None
    """Gives back the backend's concurrency slot, which a call that was parked holds until it ends."""

    @property
    def subject(self) -> str:
        """The name of the tool or prompt, or else the method. It is never text that a client chose."""
        call = self.call
        return call.params["name"] if call.method in ("tools/call", "prompts/get") else call.method

    def add(self, question: Json) -> None:
        if not self.questions:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self.wake)
        self.questions_asked += 1
        self.questions[f"question_{self.questions_asked}"] = question

    def withdraw(self, key: str) -> None:
        del self.questions[key]
        self.call.notify(notification(WITHDRAWN, {"key": key}))

    def settle(self, outcome: Json | RpcError) -> None:
        super().settle(outcome)
        release, self.release = self.release, None
        if release:
            release()
        if self.parked and self.on_ended_while_parked:
            self.on_ended_while_parked(self)
        elif self.parked:
            for key in self.questions:
                self.call.notify(notification(WITHDRAWN, {"key": key}))

    def notify(self, message: Json) -> None:
        if not self.call.notify(message) and self.parked and size_of(message) <= MAX_BACKLOG_LINE:
            self.backlog = self.backlog or deque(maxlen=MAX_BACKLOG)
            self.backlog.append(message)

    def resume(self, call: Call) -> None:
        self.call, self.resumed_at = call, time.monotonic()
        while self.backlog:
            call.notify(self.backlog.popleft())


class _Parked(NamedTuple):
    """A parked call, the function that ends it early, and the timer that will call that function."""

    interactive: InteractiveCall
    expire: Callable[[], None]
    timer: Bucket


class Parking:
    """The parked calls of all backends. There is one, since `user_parked` limits a user across backends."""

    def __init__(self) -> None:
        self._by_user: dict[str, dict[str, _Parked]] = {}
        self.detached_by_user: Counter[str] = Counter()
        self.detached_by_tenant: Counter[str] = Counter()
        """These two count the parked calls that have no open request. A legacy client's request stays
        open."""

    def park(self, interactive: InteractiveCall, abandon: Callable[[InteractiveCall], None]) -> str:
        """Parks a call, and returns the ticket that resumes it once."""
        call, ticket = interactive.call, secrets.token_urlsafe(12)

        def expire() -> None:
            if self.take(call.caller.key, ticket):
                abandon(interactive)

        while len(parked := self._by_user.get(call.caller.key, {})) >= call.limits.user_parked:
            next(iter(parked.values())).expire()  # The oldest makes room.
        entry = _Parked(interactive, expire, timers.after(call.limits.input_timeout, expire))
        self._by_user.setdefault(call.caller.key, {})[ticket] = entry
        interactive.parked = True
        self._count(call, 1)
        return ticket

    def find(self, user: str, ticket: object) -> InteractiveCall | None:
        entry = self._by_user.get(user, {}).get(ticket) if isinstance(ticket, str) else None
        return entry.interactive if entry else None

    def give_up_where(self, matches: Callable[[Principal], bool]) -> None:
        entries = [entry for parked in self._by_user.values() for entry in parked.values()]
        for interactive, expire, _ in entries:
            if matches(interactive.call.caller):
                expire()

    def take(self, user: str, ticket: str) -> InteractiveCall | None:
        """Removes a parked call and returns it, or returns None if the ticket is unknown."""
        parked = self._by_user.get(user, {})
        if ticket not in parked:
            return None
        interactive, expire, timer = parked.pop(ticket)
        timer.pop(expire, None)
        if not parked:
            del self._by_user[user]
        interactive.parked = False
        self._count(interactive.call, -1)
        return interactive

    def _count(self, call: Call, change: int) -> None:
        PARKED_CALLS.inc(change)
        if call.session:
            return
        caller = call.caller
        for counts, key in ((self.detached_by_user, caller.key), (self.detached_by_tenant, caller.tenant)):
            counts[key] += change
            if not counts[key]:
                del counts[key]
