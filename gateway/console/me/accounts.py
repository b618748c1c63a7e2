"""The section in which people connect and disconnect their own accounts and keys at backends."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from gateway.auth.credentials.account_records import Account
from gateway.auth.credentials.accounts import Accounts
from gateway.backends.backend import Backend
from gateway.base.principal import Principal
from gateway.catalog.catalog import Catalog
from gateway.catalog.view import View
from gateway.console.me.page import MY_PAGES, Card, Visitor, Visitors
from gateway.console.pages import render
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import Failure, Refusal
from gateway.protocol.messages import LIST_KINDS
from gateway.web.routing import audit_of


class AccountsSection(Card):
    """It does what the tools `connect` and `disconnect` do, for the same backends."""

    name, title, icon = "accounts", "Accounts and keys", "key"

    def __init__(self, config: LiveConfig, catalog: Catalog, accounts: Accounts, visitors: Visitors) -> None:
        self._config = config
        self._catalog = catalog
        self._accounts = accounts
        self._visitors = visitors

    async def read(self, visitor: Visitor) -> dict[str, Account | None] | None:
        found = {}
        for name, backend in self._backends(visitor).items():
            try:
                found[name] = await self._accounts.connection(name, backend.settings, visitor.session.caller)
            except Failure as failure:
                if failure.reason != "backend_down":  # That one means that it has no address for this user.
                    raise
        return found or None

    def routes(self) -> list[Route]:
        return [
            MY_PAGES.route("/connect", self._connect, "POST"),
            MY_PAGES.route("/disconnect", self._disconnect, "POST"),
        ]

    def _backends(self, visitor: Visitor) -> dict[str, Backend]:
        if visitor.caller is None:
            return {}
        offering = View(self._config, self._catalog, visitor.caller).backends_offering(*LIST_KINDS)
        return {each.name: each.backend for each in offering if each.backend.accounts}

    async def _chosen(self, request: Request) -> tuple[Principal, Backend]:
        visitor, form = await self._visitors.read_form(request)
        backend = self._backends(visitor).get(form.get("backend", ""))
        if backend is None:
            raise Refusal(
                "not_found", "You have no such service to connect. Open the page again.", status=404
            )
        audit_of(request.scope).record.backend = backend.name
        return visitor.session.caller, backend

    async def _connect(self, request: Request) -> Response:
        caller, backend = await self._chosen(request)
        link = await self._accounts.link(backend.name, caller)
        # A page and not a redirect, since the link leads on to the provider, which `form-action` forbids.
        page = render("onward.html", url=link)
        page.headers["Refresh"] = f"0; url={link}"
        return page

    async def _disconnect(self, request: Request) -> Response:
        caller, backend = await self._chosen(request)
        await self._accounts.disconnect(backend.name, backend.settings, caller)
        return RedirectResponse(f"{self._visitors.url}#{self.name}", 303)
