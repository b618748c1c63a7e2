"""Routes the requests and notifications of a legacy backend to the call or session that they are for.

Over stdio and HTTP+SSE, nothing in a question or a log message says which call caused it. Such a message is
delivered only if all open calls have the same recipient, and then goes to the likeliest of them. That
guess can be wrong, so a question that outlasts the call that it was given to moves on to another.
"""

import time
from collections.abc import Callable, Set

from gateway.backends.adapter import Adapter, wants_log, with_strictest_redaction
from gateway.backends.connection import PendingRequest
from gateway.backends.legacy.parking import InteractiveCall
from gateway.backends.legacy.subscribers import Subscribers
from gateway.base.cache import Cache
from gateway.protocol import errors, messages, questions
from gateway.protocol.messages import Json, notification, object_at
from gateway.workers.jobs import LARGE
from gateway.workers.unparsed import outline_of_params, size_of, unparsed_in

RECENT_SECONDS = 1
MAX_NEVER_ASKING = 1024
ABANDONED_SECONDS = 60
"""For this long after a call was given up, a log message may still be that call's."""


class ServerMessageRouter:
    """The `ServerMessageHandler` of one legacy instance."""

    def __init__(
        self, adapter: Adapter, relay: Set[str], notify_session: Callable[[str, Json], None]
    ) -> None:
        self.subscribers = Subscribers(adapter.connection)
        self._adapter = adapter
        self._connection = adapter.connection
        self.relay = relay
        self._notify_session = notify_session
        self._session_by_elicitation: Cache[str, str] = Cache(1024)
        self._never_asking: set[str] = set()
        """Tools and prompts that have run without asking, and so are the least likely to have asked."""
        self._last_question_at = 0.0
        self._abandoned_detectors: frozenset[str] = frozenset()
        self._abandoned_until = 0.0

    def expect_completions(self, input_requests: Json, session: str) -> None:
        """Remembers the session of each URL elicitation, whose completion is reported after its call ends."""
        for question in input_requests.values():
            name = object_at(question, "params").get("elicitationId")
            if session and isinstance(name, str) and len(name) <= 256:
                self._session_by_elicitation.put(name, session, 3600)

    def on_call_ended(self, interactive: InteractiveCall) -> None:
        if interactive.questions:
            self._reassign_questions(interactive)
        elif self._last_question_at < interactive.resumed_at and not interactive.questions_asked:
            if len(self._never_asking) >= MAX_NEVER_ASKING:
                self._never_asking.clear()
            self._never_asking.add(interactive.subject)

    def on_call_abandoned(self, interactive: InteractiveCall) -> None:
        """The backend may not stop at once, and what it then logs must still be redacted as this call's."""
        if interactive.call.detectors:
            self._abandoned_detectors = self._detectors_of_abandoned_calls() | interactive.call.detectors
            self._abandoned_until = time.monotonic() + ABANDONED_SECONDS
        self._reassign_questions(interactive)

    def _detectors_of_abandoned_calls(self) -> frozenset[str]:
        return self._abandoned_detectors if time.monotonic() < self._abandoned_until else frozenset()

    def _reassign_questions(self, interactive: InteractiveCall) -> None:
        """Deals with the open questions of a call that has ended.

        A question that was assigned by a guess may have been another call's, so it moves on. Others are
        refused.
        """
        unanswered, interactive.questions = interactive.questions, {}
        for question in unanswered.values():
            if self._can_move(question, interactive):
                self.on_request(question, None)
            else:
                self._connection.refuse(question, "The call has ended.", errors.INTERNAL_ERROR)

    def _pass_on_guessed_questions(self, interactive: InteractiveCall) -> None:
        """The backend has finished a parked call without its answers, so another call waits for them.

        That call must not depend on this one's client, which may never come back. A question that no other
        call can carry stays, and can still be answered here.
        """
        for key, question in list(interactive.questions.items()):
            if not self._connection.failure and self._can_move(question, interactive):
                interactive.withdraw(key)
                self.on_request(question, None)

    def _can_move(self, question: Json, ended: InteractiveCall) -> bool:
        """The question may have been the ended call's after all, so it must be redacted no less."""
        return ended.guessed and any(
            other.call.caller.client == ended.call.caller.client
            and other.call.detectors >= ended.call.detectors
            and not questions.lacking(question, other.call.capabilities)
            for other in with_strictest_redaction(self._candidates(None))
        )

    def _candidates(self, during: PendingRequest | None) -> list[InteractiveCall]:
        """Returns the calls that a message may belong to, the likeliest first."""
        if during:
            return [during] if isinstance(during, InteractiveCall) else []
        calls = [
            each
            for each in self._connection.open.values()
            if isinstance(each, InteractiveCall) and each.call.method in questions.ASKING_METHODS
        ]
        # Servers tend to ask at once, and in the order of the calls. So among recent calls the oldest is
        # the likeliest, and if none is recent, the newest is.
        recent = time.monotonic() - RECENT_SECONDS
        return sorted(
            self._adapter.if_one_recipient(calls),
            key=lambda each: (
                each.parked,
                each.subject in self._never_asking,
                len(each.questions),
                each.resumed_at < recent,
                abs(each.resumed_at - recent),
            ),
        )

    def on_request(self, message: Json, during: PendingRequest | None) -> None:
        if not questions.is_relayable(message, self.relay):
            self._connection.refuse(message, "The gateway does not relay this request.")
            return
        calls = [each for each in self._candidates(during) if each.call.method in questions.ASKING_METHODS]
        safe = with_strictest_redaction(calls)
        if not safe:
            self._connection.refuse(message, "The gateway cannot tell which call this request belongs to.")
            return
        chosen = next((each for each in safe if not questions.lacking(message, each.call.capabilities)), None)
        if chosen is None:
            needed = questions.lacking(message, safe[0].call.capabilities) or {}
            safe[0].call.notify(notification(questions.UNANSWERABLE, needed))
            self._connection.refuse(
                message, f"The client does not support this {next(iter(needed))} request."
            )
            return
        open_questions = [*chosen.questions.values(), message]
        size = size_of(open_questions)
        if size > chosen.call.limits.output_size or len(open_questions) > questions.MAX_QUESTIONS:
            self._connection.refuse(message, "Too many or too large requests.", errors.INVALID_REQUEST)
            return
        self._last_question_at = time.monotonic()
        if len(calls) == 1:
            self._never_asking.discard(chosen.subject)
        else:
            chosen.guessed = True
            chosen.on_ended_while_parked = self._pass_on_guessed_questions
        if size > LARGE and not unparsed_in(params := object_at(message, "params")):
            message = message | {"params": outline_of_params(params)}  # Together they are a large message.
        chosen.add(message)

    def on_notification(self, method: str, params: Json, during: PendingRequest | None) -> None:
        if method == "notifications/message":
            needed = frozenset() if during else self._detectors_of_abandoned_calls()
            for interactive in with_strictest_redaction(self._candidates(during)):
                if wants_log(interactive.call, params) and needed <= interactive.call.detectors:
                    interactive.notify(notification(method, params))
                    break
        elif method in messages.LIST_CHANGES:
            self._adapter.on_change(messages.LIST_CHANGES[method])
        elif method == "notifications/resources/updated":
            self.subscribers.updated(notification(method, params))
        elif method == "notifications/cancelled":
            self._withdraw_question(params.get("requestId"))
        elif method == "notifications/elicitation/complete":
            name = str(params.get("elicitationId"))
            if session := self._session_by_elicitation.get(name):
                self._session_by_elicitation.discard(name)
                self._notify_session(session, notification(method, {"elicitationId": name}))

    def _withdraw_question(self, request_id: object) -> None:
        for pending in self._connection.open.values():
            if isinstance(pending, InteractiveCall):
                for key, question in list(pending.questions.items()):
                    if question["id"] == request_id:
                        pending.withdraw(key)
