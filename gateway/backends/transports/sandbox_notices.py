"""Tells a caller when the sandbox is why a child's call failed.

Otherwise they would see only the child's own words, such as "attempt to write a readonly database".
"""

import json
from typing import Any

from gateway.backends.transports.large_replies import ReplyReader
from gateway.sandbox.denials import MAX_TARGET, Denial
from gateway.sandbox.reporting import MAX_SEARCHED, DenialReporter
from gateway.workers.in_flight import Reservation
from gateway.workers.jobs import Payload

_START_OF_TEXT = 86
"""A result reads as a failure if so many characters of its first line say that it is one."""
_LONG_REPLY = 1024
"""From this size on, it is quicker to see that a reply is no failure than to search it."""
_WITHOUT_DETAILS = (
    "[Notice from the gateway: this server's sandbox refused something while the call ran. "
    "The gateway's log says what.]"
)


class ExplainingReplyReader(ReplyReader):
    """Adds a notice to a failed reply if the sandbox has refused something since the previous reply."""

    denials: DenialReporter | None = None
    """Set once the child runs, if it is confined."""
    is_shared = True
    """Whether several users call this child, so that a refusal may belong to another's call."""

    def decode(self, data: Payload) -> Any:
        message = super().decode(data)
        denials = self.denials
        if denials and (denials.recent or _may_name_a_denied_path(message, data)):
            explain(message, denials, self.is_shared)
        return message

    async def _decode_in_worker(self, data: Payload, reservation: Reservation | None) -> Any:
        message = await super()._decode_in_worker(data, reservation)
        if self.denials and self.denials.recent:
            explain(message, self.denials, self.is_shared)
        return message


def _may_name_a_denied_path(message: Any, data: Payload) -> bool:
    if len(data) >= _LONG_REPLY:
        result = message.get("result") if type(message) is dict else None
        if len(data) >= MAX_SEARCHED or (type(result) is dict and _text_of_failure(result) is None):
            return False
    return b"ermission denied" in data


def explain(message: Any, denials: DenialReporter, is_shared: bool) -> None:
    """Changes the message in place."""
    if type(message) is not dict or "method" in message:
        return
    error, result = message.get("error"), message.get("result")
    content = result.get("content") if type(result) is dict else None
    if type(error) is dict and type(error.get("message")) is str:
        for notice in _notices(error["message"], denials, is_shared):
            error["message"] += f" {notice}"
    elif type(content) is list and (text := _text_of_failure(result)) is not None:
        content += [{"type": "text", "text": notice} for notice in _notices(text, denials, is_shared)]
    else:
        denials.recent.clear()


def _text_of_failure(result: Any) -> str | None:
    content = result.get("content")
    text = content[0].get("text") if type(content) is list and content and type(content[0]) is dict else None
    if type(text) is not str:
        text = ""
    # Some servers return a failure as an ordinary result.
    start = text[:_START_OF_TEXT].partition("\n")[0].lower()
    reads_as_failure = "error" in start or "failed" in start or "denied" in start
    return text if reads_as_failure or result.get("isError") is True else None


def _notices(error_text: str, denials: DenialReporter, is_shared: bool) -> list[str]:
    denials.search(error_text)
    notices = (
        _WITHOUT_DETAILS if is_shared and denial.target not in error_text else _notice(denial)
        for denial in denials.take_recent()
    )
    return list(dict.fromkeys(notices))


def _notice(denial: Denial) -> str:
    """Unlike the log, it does not quote the rest of the config or name the gateway's services."""
    remedy = "No setting allows that"
    if denial.key:
        remedy = f"The operator can add {json.dumps(denial.value[:MAX_TARGET])} to `sandbox.{denial.key}`"
    return f"[Notice from the gateway: this server's sandbox did not let it {denial.action}. {remedy}.]"
