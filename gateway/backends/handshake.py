"""The handshake adapter: makes a legacy backend look modern.

A request from the backend becomes an `input_required` result. The call that caused it stays parked,
and the client's retry resumes it.
"""

import asyncio
import time
from collections.abc import Callable, Set
from contextlib import AsyncExitStack

from gateway.backends.adapter import Adapter, wants_log
from gateway.backends.call import ABANDON, IDENTITY, Call
from gateway.backends.parking import Conversation, Parking
from gateway.backends.peer import Exchange, Peer
from gateway.backends.subscribers import Subscribers
from gateway.backends.transport import backend_down, bad_reply
from gateway.base.cache import Cache
from gateway.protocol import errors, messages, questions
from gateway.protocol.errors import Failure, Refusal, RpcError
from gateway.protocol.messages import LEGACY, LOG_LEVELS, Json, notification, object_at, without

VERSIONS = (*LEGACY, "2024-11-05")
_OFFERS: dict[str, Json] = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}
_APPS = {messages.APPS: {"mimeTypes": ["text/html;profile=mcp-app"]}}
_AFRESH = "afresh"
"""The state of a call that has ended, and whose retry is therefore a new one."""
RECENT_SECONDS = 1


async def shake_hands(peer: Peer, call: Call, relay: Set[str]) -> Json:
    offers = {kind: offer for kind, offer in _OFFERS.items() if kind in relay} | {"extensions": _APPS}
    params = {"protocolVersion": LEGACY[0], "capabilities": offers if relay else {}, "clientInfo": IDENTITY}
    greeting = await peer.ask(call.then("initialize", {}), params, {})
    if greeting.get("protocolVersion") not in VERSIONS:
        raise backend_down(f"it speaks the revision {str(greeting.get('protocolVersion'))[:40]!r}")
    return greeting


class HandshakeAdapter(Adapter):
    era = "legacy"

    def __init__(
        self,
        peer: Peer,
        greeting: Json,
        relay: Set[str],
        parking: Parking,
        to_session: Callable[[str, Json], None],
    ) -> None:
        super().__init__(peer, greeting)
        peer.listener = self
        self._version: str = greeting["protocolVersion"]
        self._relay = relay
        self._parking = parking
        self._to_session = to_session
        self._log_level = len(LOG_LEVELS) if "logging" in self.capabilities else 0
        self._url_askers: Cache[str, str] = Cache(1024)
        self._subscribers = Subscribers(peer)
        self._silent: set[str] = set()
        """Tools and prompts that have run with no question asked, and so are the last to be suspected."""
        self._asked_at = 0.0
        # The 2025 tasks are another protocol than the extension, and 2024 servers complete without saying so.
        extensions = without(object_at(self.capabilities, "extensions"), messages.TASKS)
        self.capabilities = without(self.capabilities, "tasks") | {"extensions": extensions}
        if self._version < "2025-03-26":
            self.capabilities["completions"] = {}

    async def begin(self, call: Call) -> None:
        transport = self.peer.transport
        await transport.begin_session(self._version)
        if delivery := transport.tell({"jsonrpc": "2.0", "method": "notifications/initialized"}):
            await delivery

    def has_work(self) -> bool:
        return bool(self.peer.open)

    async def call(self, call: Call) -> Json:
        if call.method == messages.LISTEN:
            return await self._listen(call)
        if call.log_level and LOG_LEVELS.index(call.log_level) < self._log_level:
            # The level is the session's, so it only ever falls; each call then takes what it asked for.
            self._log_level = LOG_LEVELS.index(call.log_level)
            await self.peer.ask_briefly(call.then("logging/setLevel", {"level": call.log_level}))
        params = call.params
        if "requestState" in params or "inputResponses" in params:
            if params.get("requestState", _AFRESH) != _AFRESH:
                return await self._resume(call)
            if call.method == ABANDON:
                return {}
            answers = params.get("inputResponses", {}).values() if "requestState" in params else ()
            if any(answer.get("action") != "accept" for answer in answers):
                raise Failure("declined", "The user did not open the page that the backend needs.")
            params = without(params, "requestState", "inputResponses")
        conversation = Conversation(call, self._carry_on)
        self.peer.send(conversation, params, {})
        return await self._follow(conversation)

    async def _resume(self, call: Call) -> Json:
        """By the adapter that parked it: after a reload, that is an earlier instance's."""
        conversation = self._parking.take(call.caller.key, call.params["requestState"])
        if conversation is None:
            raise Refusal("request_state", "This call has expired or was already resumed. Start it again.")
        return await conversation.carry_on(conversation, call)

    async def _carry_on(self, conversation: Conversation, call: Call) -> Json:
        if call.method == ABANDON:
            self._give_up(conversation)
            return {}
        conversation.resume(call)
        for key, answer in call.params.get("inputResponses", {}).items():
            if question := conversation.questions.pop(key, None):
                reply = (
                    {"error": answer[questions.DECLINED]}
                    if questions.DECLINED in answer
                    else {"result": answer}
                )
                self.peer.transport.tell({"jsonrpc": "2.0", "id": question["id"], **reply})
        return await self._follow(conversation)

    async def _follow(self, conversation: Conversation) -> Json:
        try:
            while conversation.outcome is None and not conversation.questions:
                await conversation.woken()
        except asyncio.CancelledError:
            self._give_up(conversation)
            raise
        outcome = conversation.outcome
        if outcome is None:
            asked = {key: without(each, "jsonrpc", "id") for key, each in conversation.questions.items()}
            return self._input_required(
                conversation.call, asked, self._parking.park(conversation, self._give_up)
            )
        if conversation.questions:
            self._hand_over(conversation)
        if self._asked_at < conversation.resumed_at and not conversation.asked:
            self._silent.add(conversation.subject)
        if isinstance(outcome, dict):
            outcome["resultType"] = "complete"
            return outcome
        return self._translate(outcome, conversation.call)

    def _input_required(self, call: Call, asked: Json, state: str) -> Json:
        for question in asked.values():
            name = object_at(question, "params").get("elicitationId")
            if call.session and isinstance(name, str) and len(name) <= 256:
                self._url_askers.put(name, call.session, 3600)
        return {"resultType": "input_required", "inputRequests": asked, "requestState": state}

    def _translate(self, error: RpcError, call: Call) -> Json:
        if error.code == errors.URL_ELICITATION_REQUIRED:
            pages = error.data.get("elicitations") if isinstance(error.data, dict) else None
            if not pages or not isinstance(pages, list) or call.method not in questions.ASKING_METHODS:
                raise bad_reply("a malformed or misplaced URL elicitation")
            asked = {
                f"page_{n}": {"method": "elicitation/create", "params": page} for n, page in enumerate(pages)
            }
            return self._input_required(call, asked, _AFRESH) | {questions.ENDED: error.message}
        if error.code == errors.RESOURCE_NOT_FOUND:
            error.code = errors.INVALID_PARAMS if call.method == "resources/read" else errors.INTERNAL_ERROR
        elif -32099 <= error.code <= errors.HEADER_MISMATCH:
            error.code = errors.INTERNAL_ERROR  # Free to use in 2025, and since given meanings.
        raise error

    def _give_up(self, conversation: Conversation) -> None:
        self.peer.cancel(conversation)
        for key in conversation.questions:
            conversation.call.notify(notification(questions.WITHDRAWN, {"key": key}))
        self._hand_over(conversation)
        conversation.settle(Failure("cancelled", "The call was given up."))

    def _hand_over(self, conversation: Conversation) -> None:
        """A question that was put on this call by elimination may have been another's."""
        unanswered, conversation.questions = conversation.questions, {}
        for question in unanswered.values():
            if conversation.guessed:
                self.asked(question, None)
            else:
                self.peer.refuse(question, "The call has ended.", errors.INTERNAL_ERROR)

    def _candidates(self, during: Exchange | None) -> list[Conversation]:
        """The calls that a message may belong to, the likeliest first."""
        calls = [
            each
            for each in ([during] if during else self.peer.open.values())
            if isinstance(each, Conversation) and (during or each.call.method in questions.ASKING_METHODS)
        ]
        # Servers tend to ask at once, and in the order of the calls. Failing that, the newest is the guess.
        recent = time.monotonic() - RECENT_SECONDS
        return sorted(
            calls if during else self.unambiguous(calls),
            key=lambda each: (
                each.parked,
                each.subject in self._silent,
                len(each.questions),
                each.resumed_at < recent,
                abs(each.resumed_at - recent),
            ),
        )

    def asked(self, message: Json, during: Exchange | None) -> None:
        if not questions.is_relayable(message, self._relay):
            return self.peer.refuse(message, "The gateway does not relay this request.")
        calls = [each for each in self._candidates(during) if each.call.method in questions.ASKING_METHODS]
        able = [each for each in calls if not questions.lacking(message, each.call.capabilities)]
        if not calls:
            return self.peer.refuse(message, "The gateway cannot tell which call this request belongs to.")
        if not able:
            needed = questions.lacking(message, calls[0].call.capabilities) or {}
            calls[0].call.notify(notification(questions.UNANSWERABLE, needed))
            return self.peer.refuse(
                message, f"The client does not support this {next(iter(needed))} request."
            )
        open_questions = [*able[0].questions.values(), message]
        too_large = len(messages.encode(open_questions)) > able[0].call.limits.output_size
        if too_large or len(open_questions) > questions.MAX_QUESTIONS:
            return self.peer.refuse(message, "Too many or too large requests.", errors.INVALID_REQUEST)
        able[0].guessed |= len(calls) > 1
        self._asked_at = time.monotonic()
        if len(calls) == 1:
            self._silent.discard(calls[0].subject)
        return able[0].add(message)

    def told(self, method: str, params: Json, during: Exchange | None) -> None:
        if method == "notifications/message":
            for conversation in self._candidates(during):
                if wants_log(conversation.call, params):
                    return conversation.notify(notification(method, params))
        elif method in messages.LIST_CHANGES:
            self.on_change(messages.LIST_CHANGES[method])
        elif method == "notifications/resources/updated":
            self._subscribers.updated(notification(method, params))
        elif method == "notifications/cancelled":
            for each in self.peer.open.values():
                if isinstance(each, Conversation):
                    for key in [
                        key for key, one in each.questions.items() if one["id"] == params.get("requestId")
                    ]:
                        each.withdraw(key)
        elif method == "notifications/elicitation/complete":
            name = str(params.get("elicitationId"))
            if session := self._url_askers.get(name):
                self._url_askers.discard(name)
                self._to_session(session, notification(method, {"elicitationId": name}))
        return None

    async def _listen(self, call: Call) -> Json:
        """List changes come unasked."""
        subscriber = Exchange(call)
        async with AsyncExitStack() as subscriptions:
            for uri in call.params["notifications"].get("resourceSubscriptions", ()):
                await subscriptions.enter_async_context(self._subscribers.to(uri, subscriber))
            return await self.stay(subscriber)
