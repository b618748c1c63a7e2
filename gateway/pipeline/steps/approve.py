"""The step that has a call confirmed by its user, approved by someone else, or both."""

import hashlib
import time
from collections.abc import Awaitable
from typing import NoReturn

from msgspec import Raw

from gateway.pipeline.approvals import wording
from gateway.pipeline.approvals.queue import MAX_ARGUMENTS_SIZE, new_request_id
from gateway.pipeline.approvals.records import ApprovalRequest, OwnConfirmation
from gateway.pipeline.request_state import FIRST_ROUND, RequestState
from gateway.pipeline.steps.limit import count_against_rates
from gateway.pipeline.steps.shown_call import ShownCall
from gateway.pipeline.steps.step import LiveCall, ProposedCall, StartOver, Step
from gateway.protocol.errors import Failure
from gateway.protocol.messages import Json, canonical
from gateway.protocol.questions import lacking
from gateway.telemetry.record import Approver
from gateway.workers.pool import workers

QUESTION_KEY = "gateway_confirmation"


class Approve(Step):
    """Lets a call go on once everyone has said yes who must.

    The user is asked in their client if it can ask, and if its answer counts. Any other decision is made in
    the browser, while the call is in the approval queue. A yes holds for the very arguments that were shown,
    through all later rounds of the call.
    """

    @staticmethod
    def decide(call: ProposedCall) -> None:
        if confirm := call.decision.grant.confirm:
            call.require_confirmation(in_browser=confirm == "browser")

    def run(self, call: LiveCall) -> Awaitable[None] | None:
        grant, state = call.target.decision.grant, call.state
        if grant.confirm:
            self.decide(call.proposed)
        if not (
            call.proposed.confirmations or grant.approve or state.confirming or state.linked or state.approved
        ):
            return None
        return self._approve(call)

    async def _approve(self, call: LiveCall) -> None:
        backend, given = str(call.target.backend.name), call.request.params.get("arguments")
        shown = await workers.run_if_slow(
            call.request.caller, ShownCall.of, call.proposed, backend, call.target.name, given
        )
        terms = _digest_of_terms(call, shown)
        if call.state.approved:
            _continue_approved_call(call, terms)
        else:
            await self._collect_approvals(call, shown, terms)

    async def _collect_approvals(self, call: LiveCall, shown: ShownCall, terms: str) -> None:
        state, needs_approvers = call.state, bool(call.target.decision.grant.approve)
        # A question may have been asked under another policy. Its answer must still be heard.
        needs_confirmation = bool(call.proposed.confirmations) or state.confirming
        has_accepted = state.confirming and _user_has_accepted(call) and state.rewritten == terms
        client_can_ask = has_accepted or not lacking(shown.as_form(), call.request.channel.capabilities)
        in_browser = _must_be_in_browser(call)
        needs_browser = needs_confirmation and (in_browser or not client_can_ask)
        if needs_browser and not self._can_sign_in(call):
            raise _cannot_be_asked(shown, in_browser)
        queued = await self._find(call, shown) if needs_browser or needs_approvers or state.linked else None

        own: OwnConfirmation
        if not needs_confirmation or (queued and queued.is_confirmed(in_browser)):
            own = "settled"
        elif needs_browser:
            own = "needed_in_browser"
        elif has_accepted:
            own = "given_in_client"
        else:
            await self._ask(call, shown.as_form(), RequestState(confirming=True, rewritten=terms))
            return

        if queued or needs_browser or needs_approvers:
            await self._go_through_queue(call, shown, terms, queued, own)
        elif needs_confirmation:
            _let_through(call, RequestState(approved=True, rewritten=terms))
        else:  # The policy no longer asks for what the link was for.
            _let_through(call, FIRST_ROUND)

    def _can_sign_in(self, call: LiveCall) -> bool:
        issuers = self.services.config.settings.issuers
        return any(entry.login and entry.issuer == call.request.caller.issuer for entry in issuers)

    async def _ask(self, call: LiveCall, question: Json, state: RequestState) -> None:
        call.reply = {
            "resultType": "input_required",
            "inputRequests": {QUESTION_KEY: question},
            "requestState": await self.services.states.seal(call.request, call.target, state),
        }

    async def _find(self, call: LiveCall, shown: ShownCall) -> ApprovalRequest | None:
        """Returns this call's place in the queue. Raises Failure if the call has been turned down."""
        queue, request, fingerprint = self.services.approvals, call.request, _fingerprint(call, shown)
        queued = await queue.find_call(request.caller, fingerprint)
        if queued:
            request.audit.record.approval = queued.id
            await self._refuse_if_denied(queued)
        elif request.control.approval_awaited == fingerprint:
            raise wording.gone()
        if call.state.linked:
            try:
                _user_has_accepted(call)
            except Failure:
                if queued:
                    await queue.remove(queued)
                raise
        return queued

    async def _refuse_if_denied(self, queued: ApprovalRequest) -> None:
        """Someone else's no stands until the request expires, so that a model cannot wear them down."""
        if queued.denial is None:
            return
        if not queued.is_caller(queued.denial.person):
            raise wording.denied(queued)
        await self.services.approvals.remove(queued)
        raise wording.not_confirmed()

    async def _go_through_queue(
        self,
        call: LiveCall,
        shown: ShownCall,
        terms: str,
        queued: ApprovalRequest | None,
        own: OwnConfirmation,
    ) -> None:
        queue, request = self.services.approvals, call.request
        has_seen_link = queued is not None and queued.awaits_caller
        if queued is None:
            queued = await queue.add(_new_request(call, shown).with_confirmation(own, shown.reasons))
        if own != "settled":
            queued = await queue.note_confirmation(queued, own, shown.reasons)
        if queued is None:
            raise wording.gone()
        request.audit.record.approval = queued.id

        if queued.status == "approved":
            # The rates come first, so that a call which they refuse keeps its approval.
            await count_against_rates(self.services.store, request, call.target)
            if not await queue.remove(queued):
                raise wording.gone()
            approvers = tuple(Approver(vote.person.user, vote.person.name) for vote in queued.approvals)
            state = RequestState(
                approved=True,
                rewritten=terms,
                in_browser=queued.confirmed_in == "browser",
                approval=queued.id,
                approved_by=approvers,
            )
            _let_through(call, state)
            return
        if queued.status == "confirming" and not call.state.linked:
            question = shown.as_link(queue.link(queued))
            if not lacking(question, request.channel.capabilities):
                await self._ask(call, question, RequestState(linked=True))
                return
            if not has_seen_link:  # Waiting would only keep the link from the user.
                raise self._pending(queued)
        await self._wait(call, queued)

    async def _wait(self, call: LiveCall, queued: ApprovalRequest) -> NoReturn:
        """Raises StartOver if the call is approved in time, and otherwise Failure."""
        request, began = call.request, time.monotonic()
        # A request waits only once, so that its client does not give up first.
        seconds = 0 if request.control.approval_awaited else self.services.config.settings.approvals.wait
        request.control.approval_awaited = queued.fingerprint
        try:
            decided = await self.services.approvals.wait_for_decision(queued, seconds)
        finally:
            request.audit.waited_ms += (time.monotonic() - began) * 1000
        if decided is None:
            raise wording.gone()
        await self._refuse_if_denied(decided)
        if decided.status == "approved":
            raise StartOver
        raise self._pending(decided)

    def _pending(self, queued: ApprovalRequest) -> Failure:
        has_pages = self.services.config.settings.has_login
        return wording.pending(queued, self.services.approvals.link(queued), has_pages)


def _let_through(call: LiveCall, state: RequestState) -> None:
    """The backend gets the call as it was shown, with no answers and no state of an earlier attempt."""
    call.state = state
    call.params.pop("inputResponses", None)
    call.params.pop("requestState", None)
    _audit_approval(call)


def _continue_approved_call(call: LiveCall, terms: str) -> None:
    if call.state.rewritten != terms or (_must_be_in_browser(call) and not call.state.in_browser):
        raise Failure(
            "approval_outdated",
            "The policy has changed this call's arguments, or the approval that it needs, since the user "
            "approved it. So it was stopped. It may have partly run. Start it again.",
        )
    _audit_approval(call)


def _audit_approval(call: LiveCall) -> None:
    record, state = call.request.audit.record, call.state
    if state.approval:
        record.approval = state.approval
    if state.approved_by:
        record.approved_by = state.approved_by


def _must_be_in_browser(call: LiveCall) -> bool:
    return any(each.in_browser for each in call.proposed.confirmations)


def _approver_groups(call: LiveCall) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(sorted(map(str, each.groups))) for each in call.target.decision.grant.approvers)


def _digest_of_terms(call: LiveCall, shown: ShownCall) -> str:
    """The sealed state is bound to the client's arguments. This binds it to what the policy made of them,
    and to who must approve. It is empty if the policy has added neither.
    """
    checked, groups = shown.canonical_arguments, _approver_groups(call)
    if groups:
        return hashlib.sha256(checked + canonical(groups)).hexdigest()
    return hashlib.sha256(checked).hexdigest() if shown.is_rewritten else ""


def _fingerprint(call: LiveCall, shown: ShownCall) -> str:
    """Two calls are the same if all of this is. A new session or a refreshed token makes no difference."""
    request, target = call.request, call.target
    caller = (request.caller.key_at_endpoint, request.caller.client)
    what = (target.backend.name, request.method, target.name, Raw(shown.canonical_arguments))
    needs = (_approver_groups(call), [float(each.within) for each in target.decision.grant.approvers])
    return hashlib.sha256(canonical((caller, what, needs))).hexdigest()


def _new_request(call: LiveCall, shown: ShownCall) -> ApprovalRequest:
    request, approvers, now = call.request, call.target.decision.grant.approvers, time.time()
    if len(shown.arguments.encode()) > MAX_ARGUMENTS_SIZE:
        message = (
            f"This call needs approval, and arguments over {MAX_ARGUMENTS_SIZE} bytes cannot be shown. It "
            "was not made. Make it with smaller arguments."
        )
        raise Failure("unconfirmed", message)
    within = float(min((each.within for each in approvers), default=request.limits.input_timeout))
    return ApprovalRequest(
        id=new_request_id(),
        fingerprint=_fingerprint(call, shown),
        caller=request.caller.without_rights(),
        backend=shown.backend,
        method=request.method,
        name=call.target.name,
        arguments=shown.arguments,
        created=now,
        within=within,
        expires=now + within,
        approver_groups=_approver_groups(call),
    )


def _user_has_accepted(call: LiveCall) -> bool:
    """False if there is no answer yet. Raises Failure if the answer is no."""
    answer = call.request.params.get("inputResponses", {}).get(QUESTION_KEY)
    if answer is None:
        return False
    if answer.get("action") != "accept":
        raise wording.not_confirmed()
    return True


def _cannot_be_asked(shown: ShownCall, in_browser: bool) -> Failure:
    if in_browser:
        message = (
            "This call must be confirmed in a browser, and this user has no way to sign in to the gateway "
            "there. The gateway's operator can add `login` to the user's issuer."
        )
    else:
        message = (
            "This call needs the user's confirmation, but this app cannot ask for it (it has no elicitation "
            "support), and this user cannot sign in to give it in a browser. Make the call from an app that "
            "can ask, or tell the gateway's operator."
        )
    return Failure("unconfirmed", f"{shown.paragraphs_of_reasons}{message}")
