"""Says in words what each outcome of an audit line means."""

import re

from gateway.protocol import errors

_WORDS = {
    "ok": "The request was served.",
    "input_required": "The call waits for an answer from the user.",
    "tool_error": "The tool ran, and reported an error.",
    "backend_error": "The server behind the tool answered with an error.",
    "no_token": "The request had no token.",
    "invalid_token": "The token is not one that this gateway accepts.",
    "expired_token": "The token has expired.",
    "insufficient_scope": "The token lacks a scope that this request needs.",
    "not_admitted": "This user or app is not among those that may use the gateway.",
    "not_operator": "Only an operator may open the console.",
    "revoked": "An operator has revoked this access.",
    "provider_unavailable": "The identity provider could not be asked about the token.",
    "origin": "The request came from a web page that may not call the gateway.",
    "policy": "The policy does not allow this for this user.",
    "unknown_name": "No tool or prompt of that name is offered to this user.",
    "disabled": "An operator has switched this off.",
    "argument_rule": "An argument has a value that the policy does not allow.",
    "invalid_arguments": "The arguments do not fit the tool's own schema.",
    "flow": "The call could do harm, and the assistant had read text that outsiders may have written.",
    "unconfirmed": "The call needs the user's confirmation, and did not get it.",
    "approval_outdated": "The call changed after it was confirmed.",
    "approval_pending": "The call waits for a confirmation in the browser, or for someone's approval.",
    "approval_denied": "An approver has denied the call.",
    "approval_expired": "The call's request for approval has expired, or was used by an identical call.",
    "approval_queue": "Too many calls are waiting for approval.",
    "not_approver": "The call needs the approval of someone else.",
    "already_decided": "The call had already been approved or denied.",
    "check_refused": "An outside check has refused the call, or withheld its result.",
    "check_failed": "An outside check gave no usable answer.",
    "declined": "The app could not answer a question that the tool asked.",
    "relay": "The tool asked the app for something that the gateway does not pass on.",
    "unpinned": "It has changed since an operator reviewed it.",
    "user_rate": "This user has made too many requests in a short time.",
    "tenant_rate": "This organization has made too many requests in a short time.",
    "tool_rate": "This user has called this tool too often in a short time.",
    "backend_rate": "The server behind the tool has had too many calls in a short time.",
    "broadcast_rate": "This user has sent too many answers and cancellations in a short time.",
    "user_concurrency": "This user has too many calls running at once.",
    "tenant_concurrency": "This organization has too many calls running at once.",
    "backend_concurrency": "The server behind the tool has too many calls running at once.",
    "user_streams": "This user has too many streams open.",
    "tenant_streams": "This organization has too many streams open.",
    "user_parked": "Too many of this user's calls are waiting for an answer.",
    "backend_busy": "The server behind the tool is not keeping up with its requests.",
    "instances": "There was no room to start the server behind the tool.",
    "request_size": "The request is larger than the limit.",
    "large_request_share": "This organization has sent too many large requests.",
    "upload": "Too many unfinished requests are arriving at once.",
    "subscriptions": "This user has too many subscriptions.",
    "rounds": "The tool asked too many questions in one call.",
    "timeout": "The call took longer than its time limit.",
    "read_timeout": "The app took too long to send its request.",
    "malformed": "The app sent a request that is not valid.",
    "media_type": "The request's body is not plain JSON.",
    "accept": "The app accepts no format that the gateway can answer in.",
    "http_method": "The app used an HTTP method that is not served here.",
    "not_found": "There is nothing at that address.",
    "version": "The app asked for a protocol version that the gateway does not speak.",
    "header_mismatch": "The request's headers disagree with its body.",
    "unknown_method": "The app asked for a method that the gateway does not have.",
    "unknown_task": "The task is unknown, or is someone else's.",
    "ambiguous_name": "Several servers have a tool of that name.",
    "session": "The session is unknown or has ended.",
    "request_state": "The answer belongs to a question that has expired or was already answered.",
    "client_capability": "The app lacks a feature that the tool needs.",
    "no_stream": "The app has no stream open on which it could be asked.",
    "page_gone": "The rest of that result is no longer kept.",
    "cancelled": "The app cancelled the call.",
    "aborted": "The app closed the connection before its request had arrived.",
    "backend_down": "The server behind the tool could not be reached or started.",
    "backend_auth": "The server behind the tool refused the gateway's credential.",
    "backend_throttled": "The server behind the tool asked for fewer requests.",
    "backend_credential": "The gateway could not get a credential for the server behind the tool.",
    "bad_reply": "The server behind the tool sent a reply that is not valid.",
    "output_size": "The result is larger than the limit.",
    "redaction": "The result had too much in it to redact.",
    "not_connected": "This user has not connected their account for this tool.",
    "signed_out": "The sign-in or the browser's session has ended.",
    "csrf": "A form was sent that did not come from one of the gateway's own pages.",
    "link_invalid": "The link has expired or has been used.",
    "wrong_wrapper": "The tool may change things, so it cannot be called as a read-only one.",
    "not_subscribed": "The server did not accept the subscription.",
    "token_renewed": "The user's credential has just been renewed. The call can be made again.",
    "no_sign_in": "There is no way for this user to sign in through a browser.",
    "wrong_user": "The link was opened by someone other than the user it is for.",
    "wrong_issuer": "The answer came from another identity provider than the one that was asked.",
    "not_authorized": "The provider did not grant the access that was asked for.",
    "token_reused": "A code or a refresh token was used twice, so its sign-in was ended.",
    "refresh_rate": "This app has renewed its token too often in a short time.",
    "client_document_rate": "Too many apps' descriptions were fetched in a short time.",
    "tenant_sign_ins": "This organization has too many apps signed in.",
    "invalid_client": "The app is not one that the gateway knows, or did not prove who it is.",
    "invalid_grant": "The code or the refresh token is not valid.",
    "moved": "The server behind the tool has moved to another replica.",
    "store_down": "The gateway could not reach its shared state.",
    "audit_down": "The gateway could not write its audit log, so it ran nothing.",
    "shutdown": "The gateway was stopping.",
    "interrupted": "The gateway stopped before the request had ended.",
    "internal": "The gateway failed on this request.",
    "flood": "Many requests came with no valid token.",
    "signature": "The request to the admin API was not signed with the gateway's secret.",
}

_ERROR_NAMES = {
    errors.PARSE_ERROR: "parse error",
    errors.INVALID_REQUEST: "invalid request",
    errors.METHOD_NOT_FOUND: "method not found",
    errors.INVALID_PARAMS: "invalid params",
    errors.INTERNAL_ERROR: "internal error",
    errors.RESOURCE_NOT_FOUND: "resource not found",
}
_COMMON_CAUSES = re.compile(
    r"\b(?:ECONN(?:REFUSED|RESET|ABORTED)|ETIMEDOUT|ENOTFOUND|EAI_AGAIN|E(?:HOST|NET)UNREACH"
    r"|EACCES|EPERM|ENOENT|ENOSPC|EMFILE|EPIPE|EROFS"
    r"|connection (?:refused|reset|closed|terminated|failed|lost)"
    r"|(?:could not|cannot|unable to|failed to) connect"
    r"|timed out|timeout|name or service not known|no such host|unreachable|fetch failed|too many connections"
    r"|authentication failed|permission denied|unauthorized|forbidden|certificate|rate limit|quota"
    r"|unavailable|is down|shutting down|out of memory|no space left|read-only|deadlock|syntax error)\b",
    re.IGNORECASE | re.ASCII,
)


def in_words(outcome: str) -> str:
    """Returns one sentence. It names nothing of the config, so any user may read it."""
    return _WORDS.get(outcome) or f"The request ended as `{outcome.replace('_', ' ')}`."


def describe_backend_error(code: int, message: str) -> str:
    """Describes a backend's JSON-RPC error for the audit log.

    Its message may quote arguments or someone's data, so only well-known phrases are taken from it.
    """
    name = f" ({_ERROR_NAMES[code]})" if code in _ERROR_NAMES else ""
    causes = list(dict.fromkeys(_COMMON_CAUSES.findall(message[:2000])))[:3]
    mentions = f", which mentions: {', '.join(causes)}" if causes else ""
    return f"the backend answered with error {code}{name}{mentions}"
