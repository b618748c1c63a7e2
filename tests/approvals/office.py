"""People who call through a gateway, and who open its pages."""

import html
import re

import httpx2

PEOPLE = {
    "alice": {"groups": ["staff", "managers"]},
    "bob": {"groups": ["managers"]},
    "carol": {"groups": ["security"]},
    "dave": {"groups": ["staff"]},
    "eve": {"groups": ["managers"], "org": "globex"},
    "alias": {"groups": ["managers"], "email": "Alice@acme.example"},
}


def link_in(text):
    return re.search(r"https?://\S+/approvals/[0-9a-f]{16}", text)[0]


class Office:
    def __init__(self, gateway, provider, server):
        self.gateway, self.provider, self.server = gateway, provider, server
        provider.users = {
            name: {"org": "acme", "email": f"{name}@acme.example"} | claims for name, claims in PEOPLE.items()
        }
        provider.access_token = lambda user, query: f"opaque-{user}"
        self._browsers = {}

    async def client(self, era="modern", user="alice", capabilities=None, app="chat"):
        token = self.provider.token(sub=user, aud="gw", client_id=app, **self.provider.users[user])
        return await self.gateway.client(era, token=token, capabilities=capabilities)

    def browser(self, user):
        async def reach_a_replica(request):
            if request.url.port == self.gateway.port and hasattr(self.gateway, "replicas"):
                request.url = request.url.copy_with(port=self.gateway.replicas[-1].port)

        self.provider.current = user
        if user not in self._browsers:
            self._browsers[user] = httpx2.AsyncClient(
                follow_redirects=True,
                trust_env=False,
                verify=False,
                event_hooks={"request": [reach_a_replica]},
            )
        return self._browsers[user]

    async def open(self, user, link):
        return await self.browser(user).get(link)

    async def read(self, user, link):
        page = await self.open(user, link)
        assert page.status_code == 200, page.text
        return html.unescape(page.text.partition("</style>")[2])

    async def post(self, user, link, choice):
        """Sends the form even if the page offers none, with a token from one that does."""
        page = await self.open(user, link)
        if found := re.search(r'name="csrf_token" value="([^"]+)"', page.text):
            self._browsers[user].csrf_token = found[1]
        form = {"choice": choice, "csrf_token": getattr(self._browsers[user], "csrf_token", "")}
        return await self.browser(user).post(link, data=form)

    async def decide(self, user, link, choice="approve"):
        page = await self.post(user, link, choice)
        assert page.status_code == 200, page.text

    async def close(self):
        for browser in self._browsers.values():
            await browser.aclose()
