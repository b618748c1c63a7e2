"""The handshake adapter: makes a legacy backend look modern.

A request from the backend becomes an `input_required` result. The call that caused it stays parked,
and the client's retry resumes it.
"""

import asyncio
import re
from collections.abc import Callable, Set
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from gateway.backends.adapter import Adapter
from gateway.backends.call import ABANDON, Call
from gateway.backends.connection import PendingRequest, RpcConnection
from gateway.backends.legacy.parking import InteractiveCall, Parking
from gateway.backends.legacy.server_messages import ServerMessageRouter
from gateway.backends.transports.interface import backend_down, bad_reply
from gateway.protocol import errors, messages, questions
from gateway.protocol.apps import APPS_CAPABILITY
from gateway.protocol.errors import Failure, Refusal, RpcError
from gateway.protocol.identity import IDENTITY
from gateway.protocol.messages import LEGACY, LOG_LEVELS, Json, notification, object_at, without
from gateway.workers.pool import workers
from gateway.workers.unparsed import outline_of, unparsed_in, whole_error

VERSIONS = (*LEGACY, "2024-11-05", "2024-10-07")
_OFFERS: dict[str, Json] = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}
_RESTART_STATE = "afresh"
"""The `requestState` of a call that has ended at the backend, so that its retry starts a new call."""


async def initialize(connection: RpcConnection, call: Call, relay: Set[str]) -> Json:
    """Sends `initialize` and returns its result. Raises Failure if the revision is not one that we speak."""
    offers = {kind: offer for kind, offer in _OFFERS.items() if kind in relay} | {
        "extensions": APPS_CAPABILITY
    }
    params = {"capabilities": offers, "clientInfo": IDENTITY}
    # A server should answer a revision that it does not know with one that it does. Some refuse instead.
    for offered in VERSIONS:
        try:
            server_info = await connection.request(
                call.then("initialize", {}), {"protocolVersion": offered} | params, {}
            )
            break
        except RpcError as error:
            if offered == VERSIONS[-1] or "version" not in error.message.lower():
                raise
    version = server_info.get("protocolVersion")
    if version not in VERSIONS:
        # Anything but a date is the backend's own text, which may hold a secret.
        if isinstance(version, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", version):
            raise backend_down(f"it speaks the revision {version!r}, and the gateway {', '.join(VERSIONS)}")
        raise backend_down("its answer to `initialize` names no revision of the protocol")
    return server_info


def _pages_of(error: RpcError) -> list[Json]:
    """Returns the parameters of each URL elicitation that an error asks for."""
    pages = error.data.get("elicitations") if isinstance(error.data, dict) else None
    if not isinstance(pages, list) or not pages or not all(isinstance(page, dict) for page in pages):
        raise bad_reply("a malformed URL elicitation")
    if len(pages) > questions.MAX_QUESTIONS:
        raise bad_reply(f"more than {questions.MAX_QUESTIONS} URL elicitations in one error")
    return pages


def _outlined_pages_of(large_error: RpcError) -> list[Json]:
    """A worker's job."""
    return [outline_of(page) for page in _pages_of(whole_error(large_error))]


class HandshakeAdapter(Adapter):
    """Runs calls in one session with a legacy backend."""

    era = "legacy"

    def __init__(
        self,
        connection: RpcConnection,
        server_info: Json,
        relay: Set[str],
        parking: Parking,
        notify_session: Callable[[str, Json], None],
    ) -> None:
        super().__init__(connection, server_info)
        self._router = connection.handler = ServerMessageRouter(self, relay, notify_session)
        self._version: str = server_info["protocolVersion"]
        self._parking = parking
        self._log_level = len(LOG_LEVELS) if "logging" in self.capabilities else 0
        # The tasks of 2025 are not compatible with the tasks extension. Servers of 2024 support completions
        # without declaring it.
        extensions = without(object_at(self.capabilities, "extensions"), messages.TASKS)
        self.capabilities = without(self.capabilities, "tasks") | {"extensions": extensions}
        if self._version < "2025-03-26":
            self.capabilities["completions"] = {}

    async def begin(self, call: Call) -> None:
        transport = self.connection.transport
        await transport.begin_session(self._version)
        if delivery := transport.send_one_way({"jsonrpc": "2.0", "method": "notifications/initialized"}):
            await delivery

    def has_work(self) -> bool:
        return any(pending.call.method != messages.LISTEN for pending in self.connection.open.values())

    def set_relay(self, relay: Set[str]) -> None:
        self._router.relay = relay

    async def probe(self, call: Call) -> None:
        """Sends a `ping`, and then a list request, since some servers ignore `ping`."""

        async def ask(method: str, delay: float) -> None:
            await asyncio.sleep(delay)
            with suppress(RpcError):
                await self.connection.request(replace(call.then(method, {}), is_probe=True), {}, {})

        kind = next((kind for kind in ("tools", "prompts") if kind in self.capabilities), "resources")
        await asyncio.gather(ask("ping", 0), ask(f"{kind}/list", 1))

    async def call(self, call: Call) -> Json:
        if call.method == messages.LISTEN:
            return await self._listen(call)
        if call.log_level and LOG_LEVELS.index(call.log_level) < self._log_level:
            # The level is the session's, so it only ever falls. Each call then gets what it asked for.
            self._log_level = LOG_LEVELS.index(call.log_level)
            await self.connection.request_best_effort(
                call.then("logging/setLevel", {"level": call.log_level})
            )
        params = call.params
        if "requestState" in params or "inputResponses" in params:
            if params.get("requestState", _RESTART_STATE) != _RESTART_STATE:
                return await self._resume(call)
            if call.method == ABANDON:
                return {}
            answers = params.get("inputResponses", {}).values() if "requestState" in params else ()
            if any(answer.get("action") != "accept" for answer in answers):
                raise Failure("declined", "The user did not open the page that the backend needs.")
            params = without(params, "requestState", "inputResponses")
        interactive = InteractiveCall(call, continue_with=self._continue_with)
        self.connection.send(interactive, params, {})
        return await self._await_result_or_question(interactive)

    async def _resume(self, call: Call) -> Json:
        """Continues a parked call on the adapter that parked it, which after a reload is an earlier one."""
        interactive = self._parking.take(call.caller.key, call.params["requestState"])
        if interactive is None:
            raise Refusal("request_state", "This call has expired or was already resumed. Start it again.")
        return await interactive.continue_with(interactive, call)

    async def _continue_with(self, interactive: InteractiveCall, call: Call) -> Json:
        if call.method == ABANDON:
            self._abandon(interactive)
            return {}
        interactive.resume(call)
        for key, answer in call.params.get("inputResponses", {}).items():
            if question := interactive.questions.pop(key, None):
                reply = (
                    {"error": answer[questions.DECLINED]}
                    if questions.DECLINED in answer
                    else {"result": answer}
                )
                self.connection.transport.send_one_way({"jsonrpc": "2.0", "id": question["id"], **reply})
        return await self._await_result_or_question(interactive)

    async def _await_result_or_question(self, interactive: InteractiveCall) -> Json:
        try:
            while interactive.outcome is None and not interactive.questions:
                await interactive.wait()
        except asyncio.CancelledError:
            self._abandon(interactive)
            raise
        outcome = interactive.outcome
        if outcome is None:
            input_requests = {
                key: without(each, "jsonrpc", "id") for key, each in interactive.questions.items()
            }
            return self._input_required(
                interactive.call, input_requests, self._parking.park(interactive, self._abandon)
            )
        self._router.on_call_ended(interactive)
        if isinstance(outcome, dict):
            outcome["resultType"] = "complete"
            return questions.without_internal_keys(outcome)
        return await self._translate_error(outcome, interactive.call)

    def _input_required(self, call: Call, input_requests: Json, state: str) -> Json:
        self._router.expect_completions(input_requests, call.session)
        return {"resultType": "input_required", "inputRequests": input_requests, "requestState": state}

    async def _translate_error(self, error: RpcError, call: Call) -> Json:
        if error.code == errors.URL_ELICITATION_REQUIRED:
            if call.method not in questions.ASKING_METHODS:
                raise bad_reply("a misplaced URL elicitation")
            if unparsed_in(error.data):
                pages = await workers.run_if_slow(call.caller, _outlined_pages_of, error)
            else:
                pages = _pages_of(error)
            input_requests = {
                f"page_{n}": {"method": "elicitation/create", "params": page} for n, page in enumerate(pages)
            }
            return self._input_required(call, input_requests, _RESTART_STATE) | {
                questions.ENDED: error.message
            }
        if error.code == errors.RESOURCE_NOT_FOUND:
            error.code = errors.INVALID_PARAMS if call.method == "resources/read" else errors.INTERNAL_ERROR
        elif -32099 <= error.code <= errors.HEADER_MISMATCH:
            error.code = errors.INTERNAL_ERROR  # These codes were free in 2025, and have meanings now.
        raise error

    def _abandon(self, interactive: InteractiveCall) -> None:
        self.connection.cancel(interactive)
        for key in interactive.questions:
            interactive.call.notify(notification(questions.WITHDRAWN, {"key": key}))
        self._router.on_call_abandoned(interactive)
        interactive.settle(
            Failure("cancelled", "The call was given up while it waited for an answer. Start it again.")
        )

    async def _listen(self, call: Call) -> Json:
        """Holds a subscription open. Only resources need a request: list changes are sent without one."""
        subscriber = PendingRequest(call)
        async with AsyncExitStack() as subscriptions:
            for uri in call.params["notifications"].get("resourceSubscriptions", ()):
                await subscriptions.enter_async_context(self._router.subscribers.subscribed(uri, subscriber))
            return await self.hold_subscription(subscriber)
