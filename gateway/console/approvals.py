"""`URL/approvals`: where users confirm their own calls, and approvers decide those of others.

A link only names a call. Whoever opens it must sign in, and sees the call only if it is theirs to decide.
"""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.console.pages import MAX_FORM_SIZE, PageGroup, message_page, render, render_large
from gateway.console.sessions import BrowserSession, BrowserSessions
from gateway.pipeline.approvals.queue import ApprovalQueue, no_such_request
from gateway.pipeline.approvals.records import ApprovalRequest
from gateway.pipeline.approvals.wording import needed_groups
from gateway.protocol.errors import Refusal
from gateway.web.routing import audit_of

APPROVAL_PAGES = PageGroup("approvals", "Nothing was decided")

SIGN_IN_SECONDS = 300
"""A call is shown only after a sign-in that is this recent, so that the person's groups are current."""
READING_SECONDS = 300
"""A yes counts for this much longer. A no counts from any session."""


class ApprovalPages:
    """The list of what waits for a person, the page of one call, and the answer to its form."""

    def __init__(self, url: str, queue: ApprovalQueue, sessions: BrowserSessions) -> None:
        self._list_url = f"{url.rstrip('/')}/approvals"
        self._queue = queue
        self._sessions = sessions

    def routes(self) -> list[Route]:
        decide = APPROVAL_PAGES.endpoint("decide", self._decide)
        return [
            Route("/", APPROVAL_PAGES.endpoint("list", self._list)),
            Route("/{id}", APPROVAL_PAGES.endpoint("show", self._show)),
            Route("/{id}", decide, methods=["POST"], max_body_size=MAX_FORM_SIZE),
        ]

    async def _list(self, request: Request) -> Response:
        session = await self._sessions.require(request, max_age=SIGN_IN_SECONDS)
        person = session.caller
        seen = await self._queue.seen_by(person)
        return await render_large(
            "approvals.html",
            session=session,
            link=self._queue.link,
            waiting=[each for each in seen if each.waits_for(person)],
            others=[each for each in seen if not each.waits_for(person)],
        )

    async def _show(self, request: Request) -> Response:
        session = await self._sessions.require(request, max_age=SIGN_IN_SECONDS)
        call = await self._find(request, session)
        return render(
            "approval.html",
            session=session,
            call=call,
            is_own=call.is_caller(session.caller),
            may_approve=call.waits_for(session.caller),
            needed=needed_groups(call),
            action=self._queue.link(call),
            list_url=self._list_url,
        )

    async def _decide(self, request: Request) -> Response:
        session, form = await self._sessions.read_form(request)
        call, choice = await self._find(request, session), form.get("choice")
        if choice not in ("approve", "deny"):
            raise Refusal("malformed", "The form says neither yes nor no. Open the link again.", status=400)
        record = audit_of(request.scope).record
        record.tool = choice
        if choice == "approve":
            if time.time() - session.signed_in_at > SIGN_IN_SECONDS + READING_SECONDS:
                raise Refusal("signed_out", "Your sign-in is too old. Open the link again.", status=403)
            audit_of(request.scope).begin_call()  # No approval is given while it could go unaudited.
        decided = await self._queue.decide(call, session.caller, choice == "approve")
        record.detail = call.summary
        return _outcome_page(decided, call.is_caller(session.caller))

    async def _find(self, request: Request, session: BrowserSession) -> ApprovalRequest:
        call = await self._queue.get(request.path_params["id"])
        if call is None or not call.may_be_seen_by(session.caller):
            raise no_such_request()
        record = audit_of(request.scope).record
        record.approval, record.backend = call.id, call.backend
        return call


def _outcome_page(call: ApprovalRequest, is_own: bool) -> Response:
    if call.status == "denied":
        return message_page("The call is denied", "It will not be made.")
    if call.status == "pending":
        return message_page(
            "Your yes is recorded", f"The call still needs {needed_groups(call)} to approve it."
        )
    if is_own:
        advice = "Go back to your app. If it has stopped waiting, tell it to make the same call again."
        return message_page("The call is confirmed", advice)
    return message_page(
        "The call is approved", "It will be made once, with exactly the arguments that you saw."
    )
