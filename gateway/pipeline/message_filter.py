"""Redacts and bounds what a backend sends besides a final result: notifications, errors, questions and tasks.

It depends on nothing but its fields, so a worker can run it.
"""

from collections.abc import Set
from numbers import Number
from typing import Any, NamedTuple

import msgspec

from gateway.backends.transports.interface import bad_reply
from gateway.output.bounds import bound_error, bound_notification
from gateway.output.cutting import text_size
from gateway.output.framing import ERROR_DATA_LABEL, Frame
from gateway.output.invisible import visible_json
from gateway.output.redaction.redactor import Redactor
from gateway.pipeline.encoded_result import EncodedResult
from gateway.pipeline.result_filter import ResultFilter
from gateway.protocol import errors, questions
from gateway.protocol.errors import Failure, RpcError, missing_capability
from gateway.protocol.messages import Json, encode, object_at, tool_error, without
from gateway.workers.jobs import MAX_PARSED_SIZE, compacted
from gateway.workers.unparsed import whole, whole_error, whole_result

ABOUT_OUR_REQUEST = (errors.HEADER_MISMATCH, errors.UNSUPPORTED_VERSION)
"""Errors with these codes are about the gateway's request, and not the client's."""
_KEPT_UNCHECKED = ("notifications/progress", "notifications/resources/updated")
"""A notification cannot wait for an outside check. These are of use even without their text."""
_TASK_OUTCOMES = ("result", "error", "inputRequests")


class Asking(NamedTuple):
    """A result of the type `input_required`, taken apart."""

    questions: Json
    backend_state: str | None
    other_fields: Json


class MessageFilter(msgspec.Struct):
    """All that is to be done to the messages of one call. Each method takes a message or its outline."""

    redactor: Redactor
    limit: int
    untrusted_from: str
    """The backend's name if its output is to be framed."""
    backend: str
    relay: Set[str]
    capabilities: Json
    """The client's."""
    target_name: str
    uri_read: str | None
    """As the client wrote it, if the call reads a resource."""
    is_checked: bool
    """Whether an outside check must see all text before the client does."""

    def notification(self, message: Json) -> Json | None:
        """None if it must be dropped."""
        if self.is_checked:
            if message["method"] not in _KEPT_UNCHECKED:
                return None
            message = without_text(message)
        given = whole(message["params"])
        try:
            params = self.redactor.json(self._visible(given))
        except Failure:
            return None
        # The client sent these two itself, and matches the notification by them, so they are not redacted.
        if message["method"] == "notifications/progress":
            params = params | {"progressToken": given["progressToken"]}
        if given.get("uri") == self.target_name:
            params = params | {"uri": self.target_name}
        limit = min(self.limit, MAX_PARSED_SIZE)
        return bound_notification(message | {"params": params}, limit, self.untrusted_from)

    def error(self, error: RpcError, reserved: int = 0) -> RpcError:
        """Returns what the client gets for a backend's error, within the bound less `reserved`."""
        if error.code in ABOUT_OUR_REQUEST:
            return Failure(
                "backend_error", "The backend rejected the request. Try again.", detail=str(error.code)
            )
        error = whole_error(error)
        data = self._visible(error.data, is_data=True)
        is_about_capability = error.code == errors.MISSING_CAPABILITY
        data = self.redactor.json(data) if is_about_capability else self.redactor.data(data)
        if self.uri_read is not None and error.code == errors.INVALID_PARAMS:
            data = (data if isinstance(data, dict) else {}) | {"uri": self.uri_read}
        # The adapter turns a valid URL elicitation into a question. Passing on any other would skip `relay`.
        code = errors.INTERNAL_ERROR if error.code == errors.URL_ELICITATION_REQUIRED else error.code
        frame, message = Frame(self.untrusted_from), self.redactor.text(self._visible(error.message))
        # Programs read `data`, so it is labelled and not rewritten.
        label = f"\n{ERROR_DATA_LABEL}" if frame.size and error.data is not None else ""
        room = min(self.limit - reserved, MAX_PARSED_SIZE) - frame.size - text_size(label)
        error = bound_error(RpcError(code, message, data), room)
        error.message = (error.message and frame.around(error.message)) + label
        if not is_about_capability:
            return error
        needed = object_at(error.data, "requiredCapabilities") if isinstance(error.data, dict) else {}
        if needed.keys() & set(questions.KINDS.values()) - self.relay:
            return Failure(
                "relay",
                "The backend needs something that the gateway does not relay. The operator can allow it.",
            )
        return missing_capability(needed)

    def asking(self, result: Json, max_state_length: int) -> Asking:
        result = whole_result(result)
        state = result.get("requestState")
        if not isinstance(state, str | None) or len(state or "") > max_state_length:
            raise bad_reply("a requestState that is no text, or too long for a client to send back")
        asked = self._questions(result.get("inputRequests") or {})
        only_urls = asked and all(each["params"].get("mode") == "url" for each in asked.values())
        if questions.ENDED in result and not only_urls:
            raise bad_reply("a URL elicitation with something other than URLs in it")
        other_fields = self.uncut(without(result, "requestState", "inputRequests"))
        return Asking(_compacted_questions(asked), state, other_fields)

    def new_task(self, task: Json) -> Json:
        """Its outcome is read with `tasks/get`, which applies the tool's bounds to it."""
        return self.uncut(without(whole(task), *_TASK_OUTCOMES))

    def task_status(
        self, task: Json, sealed_id: str, result_filter: ResultFilter
    ) -> tuple[Json, EncodedResult | None]:
        """A task's result, error and questions meet the same rules as a call's, and share one bound."""

        def size_without(key: str) -> int:
            return len(encode(result_filter.shape(status | {key: 0, "resultType": "complete"})))

        task, filtered = whole(task), None
        status = self.new_task(task)
        if "taskId" in status:
            status["taskId"] = sealed_id
        if "inputRequests" in task:
            status["inputRequests"] = _compacted_questions(self._questions(task["inputRequests"]))
        if error := object_at(task, "error"):
            code = error["code"] if type(error.get("code")) is int else 0
            failed = RpcError(code, str(error.get("message")), error.get("data"))
            status["error"] = self.error(failed, size_without("error")).as_json()
        if result := object_at(task, "result"):
            room = self.limit - size_without("result")
            try:
                filtered = msgspec.structs.replace(result_filter, limit=room).apply(result)
                status["result"] = filtered.json
            except Failure as failure:
                status["result"] = tool_error(failure.message)
        if (size := len(encode(without(status, "taskId")))) > self.limit:
            raise self._too_large(f"The task's status has {size} bytes")
        return status, filtered

    def uncut(self, value: Json) -> Json:
        """Redacts an object that must not be cut. Raises Failure if it is too large."""
        return compacted(self._redacted_within_bound(value))

    def _redacted_within_bound(self, value: Json) -> Json:
        value = self.redactor.json(self._visible(value))
        if "statusMessage" in value:
            value = Frame(self.untrusted_from).around_field(value, "statusMessage")
        if (size := len(encode(value))) > self.limit:
            raise self._too_large(f"The backend sent {size} bytes")
        return value

    def _too_large(self, what: str) -> Failure:
        message = f"{what}, and the bound is {self.limit}. The gateway's operator can raise `output_size`."
        return Failure("output_size", message)

    def _questions(self, asked: object) -> Json:
        if not isinstance(asked, dict) or len(asked) > questions.MAX_QUESTIONS:
            raise bad_reply("malformed or too many inputRequests")
        if sum(map(len, asked)) > MAX_PARSED_SIZE:
            raise bad_reply("inputRequests with very long keys")
        # What is checked must be what the client gets.
        visible: Json = self._visible(asked)
        for question in visible.values():
            if not questions.is_relayable(question, self.relay):
                raise Failure(
                    "relay",
                    "The backend asked something that the gateway does not relay. The operator can allow it.",
                )
            if needed := questions.lacking(question, self.capabilities):
                raise missing_capability(needed)
        return self._redacted_within_bound(
            {key: questions.attributed(question, self.backend) for key, question in visible.items()}
        )

    def _visible(self, value: Any, is_data: bool = False) -> Any:
        """It comes before redaction, since an invisible character could split a secret."""
        return visible_json(value, is_data) if self.untrusted_from else value


def _compacted_questions(asked: Json) -> Json:
    return {
        key: question | {"params": compacted(question["params"], MAX_PARSED_SIZE // len(asked))}
        for key, question in asked.items()
    }


def without_text(message: Json) -> Json:
    """Keeps of a progress report its numbers, and of a resource's update its URI."""
    params = message["params"]
    if message["method"] == "notifications/progress":
        kept = {key: params[key] for key in ("progress", "total") if isinstance(params.get(key), Number)}
        kept["progressToken"] = params["progressToken"]
    else:
        kept = {"uri": params.get("uri")}
    return message | {"params": kept}
