"""What a page of the console is given, and the shapes of a page and of a button."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from gateway.console.layout import Paging, Tab, with_query
from gateway.console.pages import render_large
from gateway.console.sessions import BrowserSession
from gateway.ops.errors import OperationError
from gateway.ops.operations import Operations
from gateway.ops.operator import Operator


@dataclass(frozen=True)
class Visit:
    """One request of an operator who has been admitted. Templates get it as `visit`."""

    operator: Operator
    operations: Operations
    session: BrowserSession
    request: Request
    url: str
    """The console's own."""
    path: str
    """This page's, below `url`."""
    tabs: Sequence[Tab]
    done: Sequence[str] = ()
    """What the button that led here has done, and then any warnings."""

    @property
    def query(self) -> dict[str, str]:
        return {name: value for name, value in self.request.query_params.items() if name != "done"}

    def given(self, name: str) -> str | None:
        """Returns a parameter exactly as it came, or None if it is missing or empty."""
        return self.request.query_params.get(name) or None

    def typed(self, name: str) -> str | None:
        """As `given`, for a field of a form, into which spaces get pasted."""
        return self.request.query_params.get(name, "").strip() or None

    def needed(self, name: str) -> str:
        value = self.given(name)
        if value is None:
            raise OperationError(f"This address lacks its `{name}`. Go back, and use the page's own link.")
        return value

    def paging(self, total: int) -> Paging:
        return Paging.of(self.request.query_params, total)

    def link(self, page: str, /, **query: object) -> str:
        return with_query(f"{self.url}/{page}" if page else self.url, query)

    def changed(self, **changes: object) -> str:
        """Returns the link to this page with other values for some parameters."""
        return self.link(self.path, **self.query | changes)

    def button(self, action: str, /, **query: object) -> str:
        """Returns the link to an action's question. Once it is answered, the operator is back here."""
        return self.link(action, **query, back=with_query(self.path, self.query))

    async def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        tenant = self.operator.tenant
        return await render_large(
            f"console/{template}",
            status,
            visit=self,
            session=self.session,
            tabs=self.tabs,
            role="Operator of all tenants" if tenant is None else f"Operator of {tenant}",
            sign_out_url=self.link("sign-out"),
            **values,
        )


def csv_file(name: str, text: str) -> Response:
    # With a byte order mark, Excel reads it as UTF-8.
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text.encode("utf-8-sig"), headers=headers, media_type="text/csv")


class ConsolePage(NamedTuple):
    """A page that changes nothing."""

    path: str
    show: Callable[[Visit], Awaitable[Response]]
    tab: str = ""
    """The title of the navigation's link that is marked while it is shown."""
    icon: str = ""
    """If it has one, that link leads to this page."""


class Question(NamedTuple):
    """What an operator is asked before an action."""

    title: str
    facts: dict[str, str | None]
    """What it concerns. Those that are None are left out."""
    effect: str
    button: str
    is_dangerous: bool = True


class Action(NamedTuple):
    """A button. Both functions read the same parameters of the address: one for a GET, one for its POST."""

    path: str
    ask: Callable[[Visit], Awaitable[Question]]
    do: Callable[[Visit], Awaitable[list[str]]]
    """Returns a sentence that says what was done, and then any warnings."""
