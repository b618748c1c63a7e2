"""Everything that a backend sends in one call passes through here: redacted first, then bounded."""

from collections.abc import Awaitable

from gateway.backends.call import Call
from gateway.backends.restarts import take_notice
from gateway.catalog.routing import Target
from gateway.output.redaction.further import FurtherRedactor
from gateway.output.redaction.redactor import Redactor, redactor
from gateway.pipeline.encoded_result import EncodedResult
from gateway.pipeline.message_filter import ABOUT_OUR_REQUEST, Asking, MessageFilter, without_text
from gateway.pipeline.pages import PageStore, first_cursor, how_to_read_on, new_result_id
from gateway.pipeline.request import Request, Result
from gateway.pipeline.result_filter import Paging, ResourceRules, ResultFilter
from gateway.protocol import questions
from gateway.protocol.budget import OverBudget, budget
from gateway.protocol.errors import Failure, Refusal, RpcError
from gateway.protocol.messages import Json
from gateway.workers.in_order import InOrder
from gateway.workers.pool import workers
from gateway.workers.unparsed import UNPARSED, unparsed_in


class Output:
    """Redacts, frames and bounds what the backend sends in one call, as the call's grant says.

    The work itself is in `ResultFilter` and `MessageFilter`, and moves to a worker if it is slow.
    """

    __slots__ = (
        "_pages",
        "_redactor",
        "_request",
        "_result_id",
        "_target",
        "_untrusted_from",
        "is_checked",
        "limit",
        "notifications",
    )

    _result_id: str
    """Names the result in cursors. It is set only if the result may be cut into pages."""

    def __init__(self, request: Request, target: Target, call: Call, pages: PageStore) -> None:
        grant = target.decision.grant
        self._request = request
        self._target = target
        self._pages = pages
        self.notifications: InOrder | None = None
        """Set by the first of them. Flush it before the call's answer is sent."""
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
        elif self._request.control.task is None:
            # The request has ended. A parked call must learn that at once, to keep this for its next round.
            return False
        else:
            if self.notifications is None:
                job = self._message_filter().notification
                self.notifications = InOrder(self._request.caller, job, channel.notify)
            return self.notifications.notify(message)
        return True

    def resource_update(self, message: Json) -> Json | None:
        """An update only says what to read again. So one that is slow to filter keeps its URI alone."""
        message_filter = self._message_filter()
        try:
            return budget.run(message_filter.notification, (message,))
        except OverBudget:
            return message_filter.notification(without_text(message))

    async def final_result(self, result: Json) -> Result:
        """The reply to the request itself. Raises NotFinal if an unparsed result proves to be none."""
        request = self._request
        result_filter = self._result_filter(request.method)
        # A notice of a restart is taken out first, as it is not the backend's text.
        if request.method == "tools/call" and (notice := take_notice(result)):
            result_filter.restart_notice = notice["text"]
        # A slow client must not hold up the answers of a child that other tenants share.
        if UNPARSED in result and self._target.instance_key.tenant and (unparsed := unparsed_in(result)):
            request.control.reservation = unparsed.reservation
        filtered = await workers.run_if_slow(request.caller, result_filter.apply, result)
        request.audit.record.redactions = filtered.redactions
        if filtered.is_cut:
            await self._note_cut(filtered)
        return filtered

    async def task_status(self, task: Json, sealed_id: str) -> Json:
        job, result_filter = self._message_filter().task_status, self._result_filter("tools/call")
        status, filtered = await workers.run_if_slow(
            self._request.caller, job, task, sealed_id, result_filter
        )
        if filtered:
            self._request.audit.record.redactions = filtered.redactions
            if filtered.is_cut:
                await self._note_cut(filtered)
        return status

    def new_task(self, task: Json) -> Awaitable[Json]:
        return workers.run_if_slow(self._request.caller, self._message_filter().new_task, task)

    def asking(self, result: Json) -> Awaitable[Asking]:
        max_state_length = self._request.limits.request_size // 2
        return workers.run_if_slow(
            self._request.caller, self._message_filter().asking, result, max_state_length
        )

    def uncut(self, value: Json) -> Awaitable[Json]:
        """Redacts a value that must not be cut, such as a skill. Raises Failure if it is too large."""
        return workers.run_if_slow(self._request.caller, self._message_filter().uncut, value)

    async def error(self, error: RpcError) -> RpcError:
        if self.notifications:
            await self.notifications.flush()
        if isinstance(error, Failure | Refusal):
            return error
        if error.code in ABOUT_OUR_REQUEST:  # A tool's headers may have changed.
            self._target.backend.pool.on_change(self._target.instance_key, "tools")
        return await workers.run_if_slow(self._request.caller, self._message_filter().error, error)

    def _message_filter(self) -> MessageFilter:
        request, backend = self._request, self._target.backend
        return MessageFilter(
            self._redactor,
            self.limit,
            self._untrusted_from,
            backend.name,
            backend.settings.relay,
            request.channel.capabilities,
            target_name=self._target.name,
            uri_read=request.params["uri"] if request.method == "resources/read" else None,
            is_checked=self.is_checked,
        )

    def _result_filter(self, method: str) -> ResultFilter:
        target, shape = self._target, self._request.channel.shape
        overflow, schema = target.decision.grant.overflow, target.item.output if target.item else None
        result_filter = ResultFilter(
            method, self._redactor, shape, self.limit, overflow, schema, self._untrusted_from
        )
        if overflow == "page" and method == "tools/call" and target.item:
            self._result_id = new_result_id()
            advice = how_to_read_on(first_cursor(self._result_id))
            result_filter.paging = Paging(target.item.public, self.limit, advice)
        elif method == "resources/read":
            is_skill_file = target.catalog.is_skill_file(target.name)
            may_be_cached = "requestState" not in self._request.params
            result_filter.resource = ResourceRules(
                target.name, is_skill_file, target.pinned_digests, may_be_cached
            )
        return result_filter

    async def _note_cut(self, filtered: EncodedResult) -> None:
        self._request.audit.record.truncated = True
        bundles, filtered.bundles = filtered.bundles, None
        if bundles:
            await self._pages.keep(self._request.caller, self._result_id, bundles)
