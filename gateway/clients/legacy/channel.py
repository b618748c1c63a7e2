"""The way back to a client that has a session."""

import asyncio
import functools
import secrets

from gateway.clients.legacy.session import Session
from gateway.pipeline.request import ClientChannel
from gateway.protocol import messages
from gateway.protocol.errors import Failure
from gateway.protocol.legacy import legacy_question, legacy_result
from gateway.protocol.messages import Json, notification, without
from gateway.protocol.questions import KINDS
from gateway.web.reply import Reply


class LegacyChannel(ClientChannel):
    """One request of a client that declared its capabilities when its session began."""

    __slots__ = ("_question_ids", "_reply", "_session", "capabilities", "log_level", "shape")

    def __init__(self, session: Session, reply: Reply, method: str) -> None:
        self._session = session
        self._reply = reply
        self.shape = functools.partial(legacy_result, method, session.state.version)
        self._question_ids: dict[str, str] = {}
        """The JSON-RPC id of each open question, by its key."""
        self.log_level = session.state.log_level
        self.capabilities = session.state.capabilities
        if not reply.can_stream and not session.stream_id:  # No question could reach this client.
            self.capabilities = without(self.capabilities, *KINDS.values())

    @property
    def version(self) -> str:
        return self._session.state.version

    def notify(self, message: Json) -> bool:
        return self._reply.notify(message)

    def check_headers(self, values: dict[str, str | None]) -> None:
        """These revisions repeat no arguments in headers."""

    def question_unanswerable(self, capabilities: Json) -> None:
        """These revisions have no error for it, so the client gets whatever the backend then answers."""

    async def ask(self, questions: Json, timeout: float) -> dict[str, Json]:
        """Returns the client's responses, by key. A question that the backend withdraws has none."""
        answers: dict[str, asyncio.Future[Json | None]] = {key: asyncio.Future() for key in questions}
        try:
            for key, question in questions.items():
                # It is random, so that two calls' questions differ and no other client can answer.
                question_id = secrets.token_urlsafe(12)
                params = legacy_question(question, self.version)
                if not self._send(messages.request(question_id, question["method"], params)):
                    raise Failure(
                        "no_stream",
                        "The backend has a question, and this app has no stream open for it. Reconnect.",
                    )
                self._question_ids[key] = question_id
                self._session.answers[question_id] = answers[key]
            _, unanswered = await asyncio.wait(answers.values(), timeout=timeout)
            if unanswered:
                raise Failure(
                    "timeout",
                    "The user did not answer in time, so the call was cancelled. Make it again when they "
                    "are ready.",
                )
        finally:
            for key in questions:
                self.question_withdrawn(key)
        return {key: response for key, answer in answers.items() if (response := answer.result())}

    def question_withdrawn(self, key: str) -> None:
        question_id = self._question_ids.pop(key, "")
        if waiting := self._session.answers.pop(question_id, None):
            waiting.set_result(None)
            self._send(notification("notifications/cancelled", {"requestId": question_id}))

    def _send(self, message: Json) -> bool:
        """On this request's own stream, or else on the session's GET stream."""
        return self.notify(message) or bool(self._session.stream_id and self._session.deliver(message))
