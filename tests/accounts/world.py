"""The servers of accounts.mjs, and a browser of plain requests that goes to another replica each time."""

import html
import re

import httpx2

URL = "https://gateway.test/mcp"
CLIENT = {"client_id": "gateway", "client_secret": "gateway-secret"}
CHANGED = "notifications/tools/list_changed"


class World:
    def __init__(self, urls):
        self.home, self.theirs, self.backend = urls["home"], urls["theirs"], urls["backend"]
        self.issuers = [{"issuer": self.home, "tenant_claim": "org", "audience": URL, "login": CLIENT}]
        self._http = httpx2.Client(base_url=urls["control"], trust_env=False)

    def control(self, name, **values):
        return self._http.post(f"/{name}", json=values).json()

    def state(self, **changes):
        return self.control("state", **changes)

    def notes(self, **auth):
        return {"notes": {"url": self.backend, "auth": {"type": "oauth", **auth}}}

    async def client(self, gateway, era="modern", user="alice", **options):
        token = self.control("token", sub=user, org="acme", aud=URL)
        return await gateway.client(era, token=token, **options)


async def link_of(client):
    return (await client.call("notes_connect")).text.split()[-1]


class Browser(httpx2.AsyncHTTPTransport):
    def __init__(self, gateway):
        super().__init__(verify=False, limits=httpx2.Limits(max_keepalive_connections=0))
        self._replicas = gateway.urls()
        self.http = httpx2.AsyncClient(transport=self, follow_redirects=True, timeout=60)
        self.stop_at = None

    async def handle_async_request(self, request):
        url = request.url
        if self.stop_at and self.stop_at in url.path:
            return httpx2.Response(200)
        if url.host == "gateway.test":
            url = httpx2.URL(next(self._replicas)).copy_with(raw_path=url.raw_path)
        sent = httpx2.Request(request.method, url, headers=request.headers, stream=request.stream)
        return await super().handle_async_request(sent)

    async def sign_in(self, url, login, stop_at=None):
        """With `stop_at`, it ends at the URL that has this in its path, without visiting it."""
        self.stop_at = stop_at
        page = await self.http.get(url)
        while prompt := re.search(r'name="prompt" value="(\w+)"', page.text):
            page = await self.http.post(page.url, data={"prompt": prompt[1], "login": login, "password": "x"})
        self.stop_at = None
        return page

    async def answer(self, consent, choice="allow", **headers):
        action, ticket = re.search(r'action="(.*?)".*?value="(.*?)"', consent.text).groups()
        return await self.http.post(action, data={"ticket": ticket, "choice": choice}, headers=headers)

    async def authorization_url(self, link, user="alice"):
        onward = await self.answer(await self.sign_in(link, user))
        return html.unescape(re.search(r'href="(.*?)"', onward.text)[1])


async def connect(gateway, client, account="wonderland", user="alice", link=None):
    browser = Browser(gateway)
    page = await browser.sign_in(
        await browser.authorization_url(link or await link_of(client), user), account
    )
    assert "is connected" in page.text, page.text
