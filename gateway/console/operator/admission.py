"""Decides who is an operator: whoever has opened a one-time link, or is named by `console.operators`."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from gateway.base.principal import Principal
from gateway.console.pages import EarlyResponse, read_form, render
from gateway.console.sessions import BrowserSession, BrowserSessions, SessionStore
from gateway.ops.console_links import ConsoleLinks
from gateway.ops.operator import Operator
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import Refusal
from gateway.telemetry.record import OPERATOR_PREFIX
from gateway.web.routing import audit_of
from gateway.web.server import client_address


class Admission:
    """The sessions of links have a cookie of their own, so that no other page takes one for a user's."""

    def __init__(
        self, config: LiveConfig, links: ConsoleLinks, by_link: SessionStore, by_sign_in: BrowserSessions
    ) -> None:
        self.url = f"{config.settings.url.rstrip('/')}/console"
        self._config = config
        self._links = links
        self._by_link = by_link
        self._by_sign_in = by_sign_in

    async def admit(self, request: Request) -> tuple[Operator, BrowserSession]:
        """For a GET. It has the browser sign in if that could help, and otherwise says how to get a link."""
        if session := await self._by_link.current(request):
            return Operator(session.caller.name, None, client_address(request.scope)), session
        if not (self._by_sign_in.can_sign_in and self._config.settings.console.operators):
            audit_of(request.scope).deny("signed_out")
            raise EarlyResponse(render("console/locked.html", 403))
        session = await self._by_sign_in.require(request)
        return self._signed_in_operator(session.caller, request), session

    async def admit_form(self, request: Request) -> tuple[Operator, BrowserSession]:
        """For a POST. It checks the origin and the CSRF token too."""
        if await self._by_link.current(request):
            session, _ = await self._by_link.read_form(request)
            return Operator(session.caller.name, None, client_address(request.scope)), session
        session, _ = await self._by_sign_in.read_form(request)
        return self._signed_in_operator(session.caller, request), session

    def _signed_in_operator(self, caller: Principal, request: Request) -> Operator:
        """This is asked at each request, so that a reload takes an operator's rights away at once."""
        entries = self._config.settings.console.entries_for(caller)
        if not entries:
            detail = "no entry of `console.operators` fits this user"
            raise Refusal(
                "not_operator",
                "You are not an operator of this gateway. If you should be, ask one to add you.",
                status=403,
                detail=detail,
            )
        tenant = None if any(entry.all_tenants for entry in entries) else caller.tenant
        return Operator(f"{caller.tenant}/{caller.user}", tenant, client_address(request.scope), caller.name)

    async def show_link(self, request: Request) -> Response:
        """Changes nothing, since terminals and chat programs fetch links to preview them."""
        link = request.query_params.get("link", "")
        if not await self._links.is_unused(link):
            if await self._by_link.current(request):  # They have come back by the same link.
                return RedirectResponse(self.url, 303)
            raise _used_link()
        return render("console/open.html", link=link, action=f"{self.url}/open")

    async def redeem_link(self, request: Request) -> Response:
        form = await read_form(request, self._config.settings.url)
        name = await self._links.redeem(form.get("link", ""), client_address(request.scope))
        if name is None:
            raise _used_link()
        caller = Principal(tenant="", user=OPERATOR_PREFIX + name, name=name)
        audit_of(request.scope).identify(caller)
        response = RedirectResponse(self.url, 303)
        await self._by_link.open(response, caller)
        return response

    async def sign_out(self, request: Request) -> Response:
        sessions = self._by_link if await self._by_link.current(request) else self._by_sign_in
        await sessions.read_form(request)
        page = render("signed_out.html", again=self.url)
        await sessions.close(request, page)
        return page


def _used_link() -> Refusal:
    message = "This link has expired or has been used. For a new one, run: mcp-gateway console"
    return Refusal("link_invalid", message, status=400)
