"""Takes a browser to its user's identity provider and back, for any page that needs to know who they are.

    browser.on_return("connect", page)                              # once
    return await browser.start(request, issuer, "connect", payload)   # redirects to the provider
    pending = browser.returned(request)                             # in `page`
    claims, tokens = await browser.finish(request, pending)

What the return needs is sealed in a cookie. So it works on any replica and in no other browser, and
visitors who never come back fill no store.
"""

import asyncio
import re
import secrets
import time
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from gateway.auth.credentials.tickets import ATTEMPT_SECONDS, invalid_link
from gateway.auth.login.login import Login, LoginRequest, ProviderTokens
from gateway.auth.oauth.errors import ProviderError
from gateway.base.sealing import Sealer
from gateway.console.pages import Endpoint, PageGroup
from gateway.protocol.errors import Refusal
from gateway.protocol.messages import Json

MAX_COOKIE_SIZE = 3900
"""Browsers drop a cookie of over 4,096 bytes, its name included."""
MAX_PENDING = 4
"""Sign-ins under way in one browser. Proxies refuse a request whose cookies are too long."""
MAX_REDEMPTIONS, QUEUE_SECONDS = 16, 10
"""For each issuer. Anyone can come back with made-up codes, which must not take all the connections to the
provider, since refreshes and keys need them too."""

SIGN_IN_PAGES = PageGroup("sign-in", "You are not signed in", "Go back to where you started, and try again.")

_STATE = re.compile(r"[a-z]+\.[0-9a-f]{32}")


class BrowserCookies:
    """The gateway's cookies. Scripts cannot read them, and other sites' forms do not send them."""

    def __init__(self, url: str) -> None:
        self._secure = url.startswith("https:")
        # With __Host-, no other host can set them. Browsers differ on whether http on loopback may have it.
        self._prefix = "__Host-mcp-gateway-" if self._secure else "mcp-gateway-"

    def get(self, request: Request, name: str) -> str:
        return request.cookies.get(self._prefix + name, "")

    def names(self, request: Request) -> list[str]:
        """Browsers send the oldest first."""
        return [name.removeprefix(self._prefix) for name in request.cookies if name.startswith(self._prefix)]

    def set(self, response: Response, name: str, value: str, seconds: int) -> None:
        response.set_cookie(self._prefix + name, value, seconds, secure=self._secure, httponly=True)

    def delete(self, response: Response, name: str) -> None:
        self.set(response, name, "", 0)

    def browser_id(self, request: Request) -> str:
        """Returns a random value that tickets are bound to. It is new unless `keep_browser_id` has set it."""
        known = self.get(request, "browser")
        return known if re.fullmatch(r"[0-9a-f]{64}", known) else secrets.token_hex(32)

    def keep_browser_id(self, response: Response, browser_id: str) -> None:
        self.set(response, "browser", browser_id, ATTEMPT_SECONDS)


class PendingLogin(msgspec.Struct, frozen=True, array_like=True):
    """A sign-in for which the browser has been sent to the provider."""

    issuer: str
    request: LoginRequest
    expires: int
    payload: str
    """Whatever the page that started it needs on the return."""


class BrowserLogin:
    """Starts sign-ins, and serves the redirect URI at which they all return."""

    def __init__(self, url: str, sealer: Sealer, logins: dict[str, Login]) -> None:
        self.url = url.rstrip("/")
        self.logins = logins
        self.cookies = BrowserCookies(url)
        self._sealer = sealer
        self._pages: dict[str, Endpoint] = {}
        self._redemptions = {issuer: asyncio.Semaphore(MAX_REDEMPTIONS) for issuer in logins}

    def routes(self) -> list[Route]:
        """They belong under `URL/accounts`."""
        return [Route("/signed-in", self._return), Route("/signed-in/{tenant:path}", self._return)]

    def on_return(self, purpose: str, page: Endpoint) -> None:
        """Names the page that serves the return of the sign-ins that have this purpose, a lowercase word."""
        self._pages[purpose] = page

    async def start(
        self, request: Request, issuer: str, purpose: str, payload: str, *, offline: bool = False
    ) -> Response:
        """Returns the redirect to the provider. `offline` asks it for a refresh token."""
        login, state = self.logins[issuer], f"{purpose}.{secrets.token_hex(16)}"
        promises_iss = await login.promises_iss()
        asked = LoginRequest(
            redirect_uri=self._redirect_uri(login, promises_iss),
            verifier=secrets.token_urlsafe(32),
            nonce=secrets.token_urlsafe(16),
            requires_iss=promises_iss,
        )
        pending = PendingLogin(issuer, asked, int(time.time()) + ATTEMPT_SECONDS, payload)
        sealed = self._sealer.seal_text(msgspec.msgpack.encode(pending), "login", state)
        if len(sealed) > MAX_COOKIE_SIZE:
            raise Refusal(
                "malformed",
                "The request to sign in is too long. Ask the gateway's operator for help.",
                status=400,
            )
        response = RedirectResponse(await login.authorization_url(asked, state, offline), 303)
        self.cookies.set(response, state, sealed, ATTEMPT_SECONDS)
        earlier = list(filter(_STATE.fullmatch, self.cookies.names(request)))
        for name in earlier[: 1 - MAX_PENDING]:
            self.cookies.delete(response, name)
        return response

    def _redirect_uri(self, login: Login, promises_iss: bool) -> str:
        """Makes sure that each response can be traced to one issuer (RFC 9700, section 4.4).

        Otherwise one issuer could send its visitor on to another, and be handed the code of that sign-in.
        Only the first issuer may answer at the shared address without naming itself in `iss`.
        """
        shared = f"{self.url}/accounts/signed-in"
        if promises_iss or login is next(iter(self.logins.values())):
            return shared
        return f"{shared}/{quote(min(login.issuer.own_tenants or {''}), safe='')}"

    async def _return(self, request: Request) -> Response:
        state = request.query_params.get("state", "")
        page = self._pages.get(state.partition(".")[0]) if _STATE.fullmatch(state) else None
        if page is None:
            return await SIGN_IN_PAGES.endpoint("signed-in", _refuse)(request)
        response = await page(request)
        self.cookies.delete(response, state)
        return response

    def returned(self, request: Request) -> PendingLogin:
        """Returns the sign-in that this browser started. Raises Refusal if there is none."""
        state = request.query_params["state"]
        plain = self._sealer.open_text(self.cookies.get(request, state), "login", state)
        if plain is None:
            raise invalid_link()
        pending = msgspec.msgpack.decode(plain, type=PendingLogin)
        if pending.expires < time.time() or pending.issuer not in self.logins:
            raise invalid_link()
        return pending

    async def finish(self, request: Request, pending: PendingLogin) -> tuple[Json, ProviderTokens]:
        """Redeems the provider's code. Raises Refusal, InvalidToken or ProviderError."""
        arrived_at = f"{self.url}/accounts/signed-in"
        if "tenant" in request.path_params:
            arrived_at += "/" + quote(request.path_params["tenant"], safe="")
        if arrived_at != pending.request.redirect_uri:
            detail = f"a sign-in that was started at {pending.issuer} came back at another issuer's address"
            raise Refusal(
                "wrong_issuer",
                "The sign-in came back from the wrong server. Start again.",
                status=400,
                detail=detail,
            )
        slots = self._redemptions[pending.issuer]
        try:
            await asyncio.wait_for(slots.acquire(), QUEUE_SECONDS)
        except TimeoutError:
            raise ProviderError(f"too many sign-ins are waiting for {pending.issuer}") from None
        try:
            return await self.logins[pending.issuer].redeem(pending.request, request.query_params)
        finally:
            slots.release()


async def _refuse(request: Request) -> Response:
    raise invalid_link()
