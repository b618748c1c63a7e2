"""Everything that a backend sends in one call passes through here: redacted first, then bounded."""

from numbers import Number
from typing import Any

from gateway.backends.call import Call
from gateway.backends.restarts import take_notice
from gateway.backends.transports.interface import bad_reply
from gateway.backends.transports.large_replies import UNPARSED, UnparsedResult
from gateway.catalog.routing import Target
from gateway.output.bounds import Bounded, bound_error, bound_notification
from gateway.output.content import with_parsed_structure
from gateway.output.cutting import text_size
from gateway.output.framing import ERROR_DATA_LABEL, Frame
from gateway.output.invisible import visible_json
from gateway.output.redaction.further import FurtherRedactor
from gateway.output.redaction.redactor import Redactor, redactor
from gateway.pipeline.pages import PageStore, first_cursor, how_to_read_on, new_result_id
from gateway.pipeline.request import EncodedResult, Request, Result
from gateway.pipeline.result_filter import ResourceRules, ResultFilter, filter_json, filter_response
from gateway.protocol import errors, questions
from gateway.protocol.budget import OverBudget, budget
from gateway.protocol.errors import Failure, Refusal, RpcError, missing_capability
from gateway.protocol.messages import Json, encode, object_at
from gateway.workers.jobs import Payload, as_json
from gateway.workers.pool import WorkerPool

_KEPT_UNCHECKED = ("notifications/progress", "notifications/resources/updated")
"""A notification cannot wait for an outside check. These are of use even without their text."""


class Output:
    """Redacts, frames and bounds what the backend sends in one call, as the call's grant says."""

    __slots__ = (
        "_pages",
        "_redactor",
        "_request",
        "_result_id",
        "_target",
        "_untrusted_from",
        "is_checked",
        "limit",
    )

    def __init__(self, request: Request, target: Target, call: Call, pages: PageStore) -> None:
        grant = target.decision.grant
        self._request = request
        self._target = target
        self._pages = pages
        self._result_id = ""  # Names the result in cursors, if it may be cut into pages.
        self._untrusted_from = target.backend.name if target.decision.labels.untrusted else ""
        self._redactor = target.backend.secrets.redactor(request.caller, call.credentials, grant.redact)
        if target.decision.private_values or target.backend.secrets.has_set_secrets:
            sent = target.decision.secrets_set(request.caller)
            secrets = target.backend.secrets.remember_set(request.caller, sent)
            self._redactor = redactor(self._redactor.given | secrets, grant.redact)
        self.limit = grant.output_size or request.limits.output_size
        self.is_checked = False
        """Whether an outside check must see all text before the client does."""

    @property
    def redactor(self) -> Redactor:
        return self._redactor

    @property
    def removes_invisible(self) -> bool:
        return bool(self._untrusted_from)

    def also_redact(self, texts: frozenset[str]) -> None:
        self._redactor = FurtherRedactor(self._redactor, texts)

    def notify(self, message: Json) -> bool:
        """Takes each of the call's notifications. Returns False if the client could not be sent it."""
        channel, params = self._request.channel, message["params"]
        if message["method"] == questions.UNANSWERABLE:
            channel.question_unanswerable(params)
        elif message["method"] == questions.WITHDRAWN:
            channel.question_withdrawn(params["key"])
        elif bounded := self.notification(message):
            return channel.notify(bounded)
        return True

    def notification(self, message: Json) -> Json | None:
        if self.is_checked:
            if message["method"] not in _KEPT_UNCHECKED:
                return None
            message = _without_text(message)
        try:
            params = self._redactor.json(self._visible(message["params"]))
        except Failure:
            return None
        # The client sent these two itself, and matches the notification by them, so they are not redacted.
        if message["method"] == "notifications/progress":
            params = params | {"progressToken": message["params"]["progressToken"]}
        if message["params"].get("uri") == self._target.name:
            params = params | {"uri": self._target.name}
        return bound_notification(message | {"params": params}, self.limit, self._untrusted_from)

    def _visible(self, value: Any, is_data: bool = False) -> Any:
        """It comes before redaction, since an invisible character could split a secret."""
        return visible_json(value, is_data) if self._untrusted_from else value

    async def final_result(self, result: Json, workers: WorkerPool) -> Result:
        """The reply to the request itself. Raises NotFinal if an unparsed result proves to be none."""
        request, unparsed = self._request, result.get(UNPARSED)
        result_filter = self._filter_for(result, request.method, self.limit)
        encoded: Payload
        if type(unparsed) is UnparsedResult:
            if self._target.instance_key.tenant:  # A slow client must not hold up other tenants' answers.
                request.control.reservation = unparsed.reservation
            job = (unparsed.json, unparsed.request_id, result.get("resultType"), result_filter)
            bounded, encoded = await workers.run(request.caller, filter_response, *job)
        else:
            try:
                with budget:
                    bounded = result_filter.apply(result)
                encoded = bounded.encoded
            except OverBudget:
                json = encode(result)
                bounded, encoded = await workers.run(request.caller, filter_json, json, result_filter)
        request.audit.record.redactions = bounded.redactions
        if bounded.cut:
            await self._note_cut(bounded)
        return EncodedResult(as_json(encoded), bool(bounded.result.get("isError")))

    async def task_result(self, result: Json, reserved: int) -> Json:
        """A tool's result inside a task's status, the rest of which takes `reserved` bytes of the bound."""
        bounded = self._filter_for(result, "tools/call", self.limit - reserved).apply(result)
        self._request.audit.record.redactions = bounded.redactions
        if bounded.cut:
            await self._note_cut(bounded)
        return with_parsed_structure(bounded.result)

    def size_around(self, reply: Json, key: str) -> int:
        """The size of a reply without the value that is about to be put under the key."""
        return len(encode(self._request.channel.shape(reply | {key: 0, "resultType": "complete"})))

    def _filter_for(self, result: Json, method: str, limit: int) -> ResultFilter:
        """Also takes any notice of a restart out of the result, as that is not the backend's text."""
        request, target = self._request, self._target
        overflow, schema = target.decision.grant.overflow, target.item.output if target.item else None
        result_filter = ResultFilter(
            method, self._redactor, request.channel.shape, limit, overflow, schema, self._untrusted_from
        )
        if method == "tools/call":
            if notice := take_notice(result):
                result_filter.restart_notice = notice["text"]
            if overflow == "page":
                self._result_id = new_result_id()
                result_filter.how_to_read_on = how_to_read_on(first_cursor(self._result_id))
        elif method == "resources/read":
            is_skill_file = target.catalog.is_skill_file(target.name)
            may_be_cached = "requestState" not in request.params
            result_filter.resource = ResourceRules(
                target.name, is_skill_file, target.pinned_digests, may_be_cached
            )
        return result_filter

    async def _note_cut(self, bounded: Bounded) -> None:
        self._request.audit.record.truncated = True
        if bounded.rest and self._result_id and self._target.item:
            caller, tool = self._request.caller, self._target.item.public
            await self._pages.keep(
                caller, self._result_id, tool, bounded.rest, self.limit, self._untrusted_from
            )

    def whole(self, value: Json) -> Json:
        """Redacts a value that must not be cut, such as a question. Raises Failure if it is too large."""
        value = self._redactor.json(self._visible(value))
        if "statusMessage" in value:
            value = Frame(self._untrusted_from).around_field(value, "statusMessage")
        if (size := len(encode(value))) > self.limit:
            raise Failure(
                "output_size",
                f"The backend sent {size} bytes, and the bound is {self.limit}. The gateway's operator can "
                "raise `output_size`.",
            )
        return value

    def questions(self, asked: object) -> Json:
        if not isinstance(asked, dict) or len(asked) > questions.MAX_QUESTIONS:
            raise bad_reply("malformed or too many inputRequests")
        backend = self._target.backend
        # What is checked must be what the client gets.
        visible: Json = self._visible(asked)
        for question in visible.values():
            if not questions.is_relayable(question, backend.settings.relay):
                raise Failure(
                    "relay",
                    "The backend asked something that the gateway does not relay. The operator can allow it.",
                )
            if needed := questions.lacking(question, self._request.channel.capabilities):
                raise missing_capability(needed)
        return self.whole(
            {key: questions.attributed(question, backend.name) for key, question in visible.items()}
        )

    def error(self, error: RpcError, reserved: int = 0) -> RpcError:
        if isinstance(error, Failure | Refusal):
            return error
        if error.code in (errors.HEADER_MISMATCH, errors.UNSUPPORTED_VERSION):
            # These are about the gateway's request, not the client's. A tool's headers may have changed.
            self._target.backend.pool.on_change(self._target.instance_key, "tools")
            return Failure(
                "backend_error", "The backend rejected the request. Try again.", detail=str(error.code)
            )
        data = self._visible(error.data, is_data=True)
        if error.code == errors.MISSING_CAPABILITY:
            data = self._redactor.json(data)
        else:
            data = self._redactor.data(data)
        if self._request.method == "resources/read" and error.code == errors.INVALID_PARAMS:
            data = (data if isinstance(data, dict) else {}) | {"uri": self._request.params["uri"]}
        # The adapter turns a valid URL elicitation into a question. Passing on any other would skip `relay`.
        code = errors.INTERNAL_ERROR if error.code == errors.URL_ELICITATION_REQUIRED else error.code
        frame, message = Frame(self._untrusted_from), self._redactor.text(self._visible(error.message))
        # Programs read `data`, so it is labelled and not rewritten.
        label = f"\n{ERROR_DATA_LABEL}" if frame.size and error.data is not None else ""
        room = self.limit - reserved - frame.size - text_size(label)
        error = bound_error(RpcError(code, message, data), room)
        error.message = (error.message and frame.around(error.message)) + label
        if error.code != errors.MISSING_CAPABILITY:
            return error
        needed = object_at(error.data, "requiredCapabilities") if isinstance(error.data, dict) else {}
        if needed.keys() & set(questions.KINDS.values()) - self._target.backend.settings.relay:
            return Failure(
                "relay",
                "The backend needs something that the gateway does not relay. The operator can allow it.",
            )
        return missing_capability(needed)


def _without_text(message: Json) -> Json:
    params = message["params"]
    if message["method"] == "notifications/progress":
        kept = {key: params[key] for key in ("progress", "total") if isinstance(params.get(key), Number)}
        kept["progressToken"] = params["progressToken"]
    else:
        kept = {"uri": params.get("uri")}
    return message | {"params": kept}
