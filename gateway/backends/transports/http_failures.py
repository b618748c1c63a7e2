"""Turns an HTTP status or a network error into a failure that says why, and what to do about it.

A body is never quoted, nor the path of a URL: either may hold a secret.
"""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp
from yarl import URL

from gateway.backends.transports.interface import CredentialRefused, backend_down, backend_lost
from gateway.protocol.errors import Failure

MAX_WAIT_SECONDS = 7 * 86400

_CHECK_URL = "Check `url`, whose path is often /mcp. For a server of the older HTTP+SSE kind, add `type: sse`"
_ADVICE = {
    400: f"the server did not understand the request. {_CHECK_URL}",
    404: f"no MCP server is at this path. {_CHECK_URL}",
    405: f"this path takes no POST. {_CHECK_URL}",
    406: f"the server offers neither JSON nor an event stream. {_CHECK_URL}",
    407: "the proxy wants a password. Write it as http://USER:PASSWORD@HOST:PORT in `proxy` or HTTP_PROXY",
    413: "the request is too large for the server, or for a proxy in front of it. Raise the limit there",
    421: "the server does not accept this host name. Allow the name there, or set `headers: {Host: NAME}`",
    431: "the request's headers are too large for the server. Raise its limit, or shorten `headers`",
    502: "a proxy in front of the server cannot reach it. Check that the server is running",
    503: "the server is overloaded or not ready. Check that it is running",
    504: "a proxy in front of the server gave up waiting for it. Raise that proxy's time limit",
}
_SCOPES = re.compile(r'\bscope="([\w:./ -]{1,200})"', re.ASCII)
_SHORTEST_SECRET = 8


def failure_for(response: aiohttp.ClientResponse) -> Failure:
    """Returns the failure for a response whose status is 300 or above."""
    status = response.status
    if status in (401, 403):
        return _credential_failure(response)
    wait = advice_to_wait(response)
    if status == 429:
        wait = wait or "Try again later."
        detail = f"HTTP 429: the backend's own rate limit is reached. {wait} Its `rate` key can keep below it"
        return Failure("backend_throttled", f"The backend's own rate limit is reached. {wait}", detail=detail)
    if status < 400:
        return backend_down(f"HTTP {status}: {_unfollowed_redirect(response)}")
    usual = "the server failed" if status >= 500 else "the server refused the request"
    detail = f"HTTP {status}: {_ADVICE.get(status, f'{usual}. Its own log should say why')}"
    failure = backend_lost(detail) if status >= 500 else backend_down(detail)
    if status == 413:
        failure.message = "The request is too large for the backend. Send less at a time."
    elif wait:
        failure.message += f" {wait}"
    return failure


def advice_to_wait(response: aiohttp.ClientResponse) -> str:
    """Returns a sentence for the `Retry-After` header, which holds seconds or a date, or else nothing."""
    value = response.headers.get("Retry-After", "")
    try:
        seconds = (
            float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return ""
    return f"Try again in {min(max(seconds, 1), MAX_WAIT_SECONDS):.0f} s."


def _credential_failure(response: aiohttp.ClientResponse) -> CredentialRefused:
    status, challenge = response.status, ", ".join(response.headers.getall("WWW-Authenticate", ()))
    if "insufficient_scope" in challenge:
        found = _SCOPES.search(challenge)
        scope = f"the scope {found[1]!r}" if found and not _repeats_request(found[1], response) else "a scope"
        return CredentialRefused(
            status,
            f"the credential lacks {scope}. Add it to `auth.scopes`, or use a token that has it",
            f"The backend needs {scope} for this, which the gateway's credential lacks. Tell the gateway's "
            "operator.",
        )
    if "resource_metadata" in challenge and "Authorization" not in response.request_info.headers:
        advice = "the server wants each user to sign in. Add `auth: {type: oauth}`, or a token in `headers`"
    elif status == 401:
        advice = "the server wants a credential, or another one. Check `headers` and `auth`"
    else:
        advice = (
            "the server forbids this. Check the rights of the credential in `headers` or `auth`, "
            "and that the server allows the gateway's address and the host name in `url`"
        )
    return CredentialRefused(status, advice)


def _repeats_request(text: str, response: aiohttp.ClientResponse) -> bool:
    """Whether a backend's text holds a word from the request's URL or headers, which may be a secret."""
    request = response.request_info
    sent = " ".join(
        [request.url.path_qs, *(value for name, value in request.headers.items() if name != "Host")]
    )
    return any(word in text for word in re.findall(rf"[\w.-]{{{_SHORTEST_SECRET},}}", sent))


def _unfollowed_redirect(response: aiohttp.ClientResponse) -> str:
    with suppress(ValueError, KeyError):
        target = response.url.join(URL(response.headers["Location"]))
        if target.origin() != response.url.origin():
            origin = str(target.origin())[:200]
            place = "another origin" if _repeats_request(origin, response) else f"another origin, {origin!r}"
            return (
                f"it redirects to {place}, which gets no credential. If that is the server, put it in `url`"
            )
        if target.path.rstrip("/") == response.url.path.rstrip("/") and target.path != response.url.path:
            return f"it redirects. {'Add a' if target.path.endswith('/') else 'Remove the'} final / in `url`"
    return "it redirects in a circle, or in a way that drops the request. Put the final address in `url`"


def describe(error: Exception) -> str:
    """Describes an error for the log. Most quote the URL, which may hold a secret, so they are only named."""
    name = type(error).__name__
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return (
            f"the proxy refused the connection with HTTP {error.status}. Check `proxy` or HTTPS_PROXY, "
            "or add the host to NO_PROXY"
        )
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"the proxy cannot be reached: {error}. Check `proxy` or HTTPS_PROXY"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"{error}. If a private authority issued the certificate, name its file in `tls: {{ca: FILE}}`"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"{error}. Check `url`, and that the server is running"
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "the connection timed out. Check `url`; if the way out is a proxy, set HTTPS_PROXY"
    if isinstance(error, ValueError):
        return (
            f"the request cannot be made ({name}). Look for a line break in `headers`, or a password in `url`"
        )
    if is_encoding_error(error):
        return (
            "the reply is compressed wrongly, or not with gzip or deflate. Turn off the server's compression"
        )
    return f"the connection broke, or the reply is not HTTP ({name}). The server's own log should say why"


def is_encoding_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, aiohttp.http_exceptions.ContentEncodingError):
        error = error.__cause__
    return error is not None
