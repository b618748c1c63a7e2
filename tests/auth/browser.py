"""A user at oidc-provider's sign-in and consent pages."""

import asyncio
import re

import httpx2


class Browser:
    def __init__(self, login):
        self.login = login
        self.authorizations = []
        """The query of each authorization request."""
        self._cookies = httpx2.Cookies()
        self._tabs = []

    async def open(self, url):
        """Returns at once, as opening a real browser does."""
        self._tabs.append(asyncio.create_task(self.visit(url)))

    async def visit(self, url):
        async with httpx2.AsyncClient(
            cookies=self._cookies.jar,
            follow_redirects=True,
            timeout=60,
            event_hooks={"request": [self._note]},
        ) as http:
            page = await http.get(url)
            while prompt := re.search(r'name="prompt" value="(\w+)"', page.text):
                page = await http.post(
                    page.url, data={"prompt": prompt[1], "login": self.login, "password": "x"}
                )
            assert page.status_code == 200, page.text

    async def _note(self, request):
        if request.url.path == "/auth":
            self.authorizations.append(dict(request.url.params))
