"""Keeps a browser signed in for a short while, for pages that show or change something of a user's.

    session = await sessions.require(request)           # a GET: has the browser sign in if need be
    session, form = await sessions.read_form(request)   # a POST: checks the origin and the CSRF token

The session is sealed in the store, and the cookie only names it. A token for the MCP endpoint opens none.
"""

import hmac
import secrets
import time
from typing import Literal
from urllib.parse import quote, unquote, urlencode, urlsplit

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from gateway.auth.tokens.authenticator import Authenticator
from gateway.base.principal import Principal
from gateway.base.sealing import Sealer
from gateway.cluster.caps import put_within
from gateway.cluster.limits import rate_limit, refusal_for
from gateway.cluster.store import LimitSet, Store
from gateway.config.units import Rate
from gateway.console.browser import SIGN_IN_PAGES, BrowserLogin
from gateway.console.pages import EarlyResponse, read_form, render
from gateway.protocol.errors import Refusal
from gateway.protocol.messages import encode
from gateway.web.routing import audit_of

SESSION_SECONDS = 1800
USER_SESSIONS, TENANT_SESSIONS, ALL_SESSIONS = 16, 4096, 16_384
PAGE_RATE = Rate(300, 60)
"""For each user. A page costs far more than a call."""


class BrowserSession(msgspec.Struct, frozen=True, kw_only=True):
    """A browser whose user has signed in."""

    version: Literal[1]
    caller: Principal
    """It has the groups and claims of the moment of the sign-in, and no client and no scopes."""
    signed_in_at: float
    """Seconds since the epoch."""
    csrf_token: str


class SessionStore:
    """Opens, finds and closes the sessions of one cookie. It raises StoreDown while Redis is down."""

    def __init__(
        self, cookie: str, browser: BrowserLogin, store: Store, sealer: Sealer, authenticator: Authenticator
    ) -> None:
        """The cookie's name is sealed into its value, so a session of one kind cannot pass for another."""
        self._cookie = cookie
        self._browser = browser
        self._store = store
        self._sealer = sealer
        self._authenticator = authenticator

    async def current(self, request: Request) -> BrowserSession | None:
        """Returns the browser's session, if it has one, and names its user in the audit line."""
        key = self._key_of(request)
        if key is None:
            return None
        plain = self._sealer.open(await self._store.get(self._namespace, key) or b"", "browser session", key)
        if plain is None:
            return None
        session = msgspec.json.decode(plain, type=BrowserSession)
        if session.caller.expires <= time.time():  # The store's own expiry is not sealed.
            return None
        audit_of(request.scope).identify(session.caller)
        if self._authenticator.was_revoked_since(session.caller, session.signed_in_at):
            return None
        limit = rate_limit(f"user_rate/pages/{session.caller.key}", PAGE_RATE)
        if exceeded := await self._store.acquire(LimitSet([limit])):
            raise refusal_for(exceeded)
        return session

    async def read_form(self, request: Request) -> tuple[BrowserSession, dict[str, str]]:
        """Returns the session and the fields of a form that was posted from one of its own pages."""
        form = await read_form(request, self._browser.url)
        session = await self.current(request)
        if session is None:
            raise Refusal("signed_out", "Your session has ended. Open the page again.", status=403)
        if not hmac.compare_digest(form.get("csrf_token", "").encode(), session.csrf_token.encode()):
            raise Refusal("csrf", "This form is out of date. Open the page again.", status=403)
        return session, form

    async def open(self, response: Response, caller: Principal) -> BrowserSession:
        """Starts a session for a caller whose identity is proven, and sets its cookie."""
        key, namespace = secrets.token_hex(16), self._namespace
        now = time.time()
        caller = msgspec.structs.replace(caller, expires=now + SESSION_SECONDS)
        session = BrowserSession(
            version=1, caller=caller, signed_in_at=now, csrf_token=secrets.token_urlsafe(32)
        )
        caps = [
            (f"{namespace}/user/{caller.key}", USER_SESSIONS),
            (f"{namespace}/tenant/{caller.tenant}", TENANT_SESSIONS),
            (namespace, ALL_SESSIONS),
        ]
        sealed = self._sealer.seal(encode(session), "browser session", key)
        await put_within(self._store, caps, key, sealed, SESSION_SECONDS)
        cookie = self._sealer.seal_text(key.encode(), f"{self._cookie} cookie")
        self._browser.cookies.set(response, self._cookie, cookie, SESSION_SECONDS)
        return session

    async def close(self, request: Request, response: Response) -> None:
        """Signs the browser out of the gateway's pages. Its user stays signed in at their provider."""
        if key := self._key_of(request):
            await self._store.delete(self._namespace, key)
        self._browser.cookies.delete(response, self._cookie)

    @property
    def _namespace(self) -> str:
        """Changes when Redis restarts, since an old snapshot may hold a session that was closed since."""
        return f"browser-sessions/{self._store.epoch}"

    def _key_of(self, request: Request) -> str | None:
        """The cookie is sealed, so that a made-up one is refused without asking the store."""
        key = self._sealer.open_text(
            self._browser.cookies.get(request, self._cookie), f"{self._cookie} cookie"
        )
        return key.decode() if key else None


class BrowserSessions(SessionStore):
    """The sessions of people who have signed in at their identity provider."""

    def __init__(
        self, browser: BrowserLogin, store: Store, sealer: Sealer, authenticator: Authenticator
    ) -> None:
        super().__init__("session", browser, store, sealer, authenticator)
        browser.on_return("session", SIGN_IN_PAGES.endpoint("signed-in", self._signed_in))

    def routes(self) -> list[Route]:
        """They belong under `URL/accounts`."""
        return [SIGN_IN_PAGES.route("/sign-in", self._issuer_chosen)]

    @property
    def can_sign_in(self) -> bool:
        """Whether any issuer has `login`."""
        return bool(self._browser.logins)

    async def require(
        self, request: Request, *, max_age: float = SESSION_SECONDS, issuer: str | None = None
    ) -> BrowserSession:
        """Returns the session, or raises EarlyResponse to have the browser sign in and come back here.

        A session that is older than `max_age` seconds does not count. `issuer` spares the user the choice.
        """
        session = await self.current(request)
        if session and time.time() - session.signed_in_at <= max_age:
            return session
        logins, place = self._browser.logins, self._place_of(request)
        if not logins:
            raise Refusal(
                "no_sign_in",
                "This gateway has no sign-in for browsers. Its operator can add `login` to an issuer.",
                status=403,
            )
        if session and issuer is None:
            issuer = session.caller.issuer
        if len(logins) == 1:
            issuer = next(iter(logins))
        if issuer in logins:
            raise EarlyResponse(await self._browser.start(request, issuer, "session", place))
        choices = [
            (login.name, f"{self._browser.url}/accounts/sign-in?{urlencode({'issuer': name, 'next': place})}")
            for name, login in logins.items()
        ]
        raise EarlyResponse(render("choose_issuer.html", choices=choices))

    def _place_of(self, request: Request) -> str:
        """Returns the page's address relative to `url`."""
        base = unquote(urlsplit(self._browser.url).path)
        path = quote(request.scope["path"].removeprefix(f"{base}/").removesuffix("/"))
        query = request.scope["query_string"].decode("latin-1")
        return f"{path}?{query}" if query else path

    async def _issuer_chosen(self, request: Request) -> Response:
        issuer = request.query_params.get("issuer", "")
        if issuer not in self._browser.logins:
            raise Refusal(
                "not_found",
                "There is no such place to sign in. Open the page again, and choose from its list.",
                status=404,
            )
        return await self._browser.start(request, issuer, "session", request.query_params.get("next", ""))

    async def _signed_in(self, request: Request) -> Response:
        pending = self._browser.returned(request)
        claims, _ = await self._browser.finish(request, pending)
        caller = self._browser.logins[pending.issuer].rules.user_of(claims)
        audit_of(request.scope).identify(caller)
        self._authenticator.check_user(caller)
        # Whatever the place is, it comes after our own address, so this cannot lead to another site.
        response = RedirectResponse(f"{self._browser.url}/{pending.payload}", 303)
        await self.open(response, caller)
        return response
