"""What users and models are told of a call that needs confirmation or approval."""

import json
import re
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime

from gateway.output.invisible import is_invisible
from gateway.pipeline.approvals.records import ApprovalRequest, name_of
from gateway.protocol.budget import budget
from gateway.protocol.errors import FORBIDDEN, Failure

_NOT_ASCII = re.compile(r"[^\x00-\x7e]")


def made_visible(text: str) -> str:
    """Spells out the characters that hide or reorder text, so that the user sees what is sent."""

    def escaped_if_invisible(match: re.Match[str]) -> str:
        budget.check()
        character = match[0]
        if unicodedata.category(character)[0] in "CZ" or is_invisible(character):
            return json.dumps(character)[1:-1]
        return character

    return _NOT_ASCII.sub(escaped_if_invisible, text)


def clock_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")


def needed_groups(request: ApprovalRequest, quoted: Callable[[str], str] = str) -> str:
    """Returns a phrase such as "someone in leads or managers, and someone in security"."""
    lists = (request.approver_groups[position] for position in request.unmet())
    return ", and ".join(f"someone in {' or '.join(map(quoted, groups))}" for groups in lists)


def pending(request: ApprovalRequest, link: str, has_pages: bool) -> Failure:
    """Its words must make a model pass the link on, and then repeat the call unchanged."""
    if request.awaits_caller:
        need = (
            "The user must confirm it in their browser. Show them this link now, and do not open it "
            f"yourself: {link}\nWhen they have confirmed it,"
        )
    else:
        where = f"at {link}" if has_pages else f"with `mcp-gateway approvals --approve {request.id}`"
        who = needed_groups(request) if has_pages else "the gateway's operator"
        need = f"It needs the approval of {who}, who can give it {where}\nTell the user so. Then"
    return Failure(
        "approval_pending",
        f"Approval is pending, so this call has not been made yet. {need} retry the same call with exactly "
        "the same arguments. It will wait for the decision, and run once it is approved. A call with other "
        f"arguments needs a new approval. This request expires at {clock_time(request.expires)}.",
        code=FORBIDDEN,
    )


def not_confirmed() -> Failure:
    return Failure("unconfirmed", "The user did not approve this call, so it was not made.")


def denied(request: ApprovalRequest) -> Failure:
    assert request.denial
    person = request.denial.person
    return Failure(
        "approval_denied",
        f"This call was denied by {name_of(person)}, so it was not made. Do not retry it, and do not try to "
        "get the same effect in another way.",
        code=FORBIDDEN,
        detail=f"denied by {person.user}",
    )


def gone() -> Failure:
    return Failure(
        "approval_expired",
        "This call was not made. Its request for approval has expired, or an identical call has used the "
        "approval. Making the call again starts a new request.",
        code=FORBIDDEN,
    )
