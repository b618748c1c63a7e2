"""The people of the soak: users who call tools, and in each tenant a manager with a browser."""

import json
import re
from collections import Counter

from tests.approvals.office import link_in
from tests.console.browsing import Browser, csrf_of, text_of
from tests.endpoints.helpers import client_at
from tests.sign_in.app import URL, App, Network
from tests.support.calls import FORM
from tests.support.clients import EVERYTHING

TENANTS = ("acme", "globex")
MARK = re.compile(rb"mark-([a-z]+)-([a-z]+)")
CARD = "4111-0000-CARD"
LARGE = "x" * 100_000
"""Large enough for a worker process, as an argument and as a result."""
PAGES = ("", "/backends", "/backend?name=own", "/instances", "/people", "/access", "/approvals")


def check_marks(raw, tenant, user=None):
    """Everything that a user sends holds their mark. Without `user`, any of the tenant's may be there."""
    for found_tenant, found_user in MARK.findall(raw):
        assert found_tenant.decode() == tenant, raw[:2000]
        assert (user and found_user.decode()) == user, raw[:2000]


class Account:
    """A person who has signed in through the gateway. All their clients share its tokens."""

    def __init__(self, gateway, provider, tenant, user):
        self.gateway, self.provider, self.tenant, self.user = gateway, provider, tenant, user
        self.id = f"{user}@{tenant}.example"
        provider.users[self.id] = {"org": tenant, "groups": ["managers" if user == "carol" else "staff"]}
        self.app, self.browser = App(gateway), Browser(URL, transport=Network(gateway))
        for http in (self.app.http, self.browser):
            http.event_hooks["request"] = [self._count]
        self.requests, self.clients = 0, []

    async def _count(self, request):
        self.requests += request.url.host == "gateway.test"

    async def sign_in(self):
        self.provider.current = self.id
        self.tokens = await self.app.sign_in()

    async def refresh(self):
        self.tokens = await self.app.refreshed(self.tokens)
        for client in self.clients:
            client.token = self.tokens["access_token"]

    async def client(self, era, endpoint=""):
        token = self.tokens["access_token"]
        client = await client_at(self.gateway, endpoint, era, token=token, capabilities=EVERYTHING)
        client.answerer = lambda _: {"action": "accept", "content": {"m": f"mark-{self.tenant}-{self.user}"}}
        self.clients.append(client)
        return client

    async def open(self, url):
        """Signs the browser in if need be, so only one account may be doing this at a time."""
        self.provider.current = self.id
        page = await self.browser.get(url)
        assert page.status_code == 200, text_of(page)
        check_marks(page.content, self.tenant)
        assert not [other for other in TENANTS if other != self.tenant and other in text_of(page)]
        return page


async def tour(user, client, manager, number):
    """A manager approves a call and looks at the console. The user looks at their own page, and refreshes."""
    arguments = {"m": f"mark-{user.tenant}-{user.user}-{number}"}
    page = await manager.open(link_in((await client.call("shared_pay", arguments)).failure))
    assert arguments["m"] in text_of(page)
    await manager.browser.post(page.url, data={"choice": "approve"} | csrf_of(page))
    assert (await client.call("shared_pay", arguments)).value == arguments
    for path in (*PAGES, f"/person?tenant={user.tenant}&user={user.id}", "/audit?text=nowhere"):
        await manager.open(f"console{path}")
    assert user.id in text_of(await manager.open("console/audit?kind=calls"))
    assert "shared_fetch" in text_of(await user.open("me?backend=shared"))
    await user.refresh()


class Caller:
    """One user's client of one era, which makes calls of every kind at random."""

    def __init__(self, account, chance, ports):
        """`ports` has the port that children may connect to, and then one that they may not."""
        self.account, self.chance, self.ports = account, chance, ports
        self.tenant, self.user = account.tenant, account.user
        self.outcomes = Counter()

    async def work(self, era, calls):
        self.client, self.searcher = await self.account.client(era), await self.account.client(era, "search")
        stream = await self.client.listen()
        await self.client.call("shared_fetch")  # It marks the user.
        shares = {self.echo: 64, self.with_progress: 19, self.abort: 3, self.list_tools: 2, self.search: 2}
        shares |= {self.checked: 3, self.connect: 3, self.send_out: 2, self.ask: 1, self.large: 1}
        for kind in self.chance.choices(list(shares), shares.values(), k=calls):
            self.outcomes["sent"] += 1
            self.outcomes[kind.__name__] += 1
            backend = self.chance.choice(["own", "tenant", "shared"])
            await kind(backend, f"mark-{self.tenant}-{self.user}-{self.outcomes['sent']}")
        await self.client.call("own_add_tool", {"name": f"mark-{self.tenant}-{self.user}"})
        await self.client.call("tenant_add_resource", {"uri": f"test://mark-{self.tenant}-{self.user}"})
        check_marks((await self.client.rpc("resources/list")).raw, self.tenant)
        check_marks(stream.raw, self.tenant)
        await self.list_tools()
        await self.search()
        stream.abort()

    def expect(self, answer, backend, text):
        check_marks(answer.raw, self.tenant, self.user)
        if "error" in answer.messages[-1] or answer.result.get("isError"):
            assert backend != "shared", answer.raw[:2000]  # Only children are killed.
            self.outcomes["failed"] += 1
        else:
            assert answer.text == text

    async def echo(self, backend, mark):
        self.expect(await self.client.call(f"{backend}_echo", {"m": mark}), backend, json.dumps({"m": mark}))

    async def large(self, backend, mark):
        await self.echo(backend, f"{mark} {LARGE}")

    async def with_progress(self, backend, mark):
        params = _sleep(backend, seconds=0, mark=mark, steps=2)
        self.expect(await self.client.once("tools/call", params, id=1), backend, mark)

    async def abort(self, backend, mark):
        running = await self.client.begin("tools/call", _sleep(backend, seconds=30, steps=1), id=mark)
        if self.client.era == "legacy":
            await self.client.notify("notifications/cancelled", {"requestId": mark})
        running.abort()

    async def ask(self, backend, mark):
        backend = "asking" if backend == "own" else backend
        answer = await self.client.call(f"{backend}_ask", {"rounds": [[FORM]]})
        self.expect(answer, backend, json.dumps([[self.client.answerer(None)]]))

    async def list_tools(self, *_):
        check_marks((await self.client.rpc("tools/list")).raw, self.tenant, self.user)

    async def search(self, backend="shared", mark="mark"):
        found = await self.searcher.call("find_tools", {"query": "shared_scan"})
        assert found.value["tools"][0]["name"] == "shared_scan"
        check_marks((await self.searcher.call("find_tools", {"query": "mark"})).raw, self.tenant, self.user)
        answer = await self.searcher.call("call_tool", {"name": f"{backend}_echo", "arguments": {"m": mark}})
        self.expect(answer, backend, json.dumps({"m": mark}))

    async def checked(self, _, mark):
        answer = await self.client.call("shared_scan", {"m": f"{mark} {CARD}"})
        self.expect(answer, "shared", json.dumps({"m": f"{mark} [redacted]"}))

    async def send_out(self, _, mark):
        self.client.questions.clear()
        self.expect(await self.client.call("shared_send", {"m": mark}), "shared", json.dumps({"m": mark}))
        [question] = self.client.questions
        assert mark in question["params"]["message"]

    async def connect(self, *_):
        port, text = self.chance.choice(list(zip(self.ports, ("connected", "not allowed"), strict=True)))
        self.expect(await self.client.call("own_dial", {"port": port}), "own", text)


def _sleep(backend, **arguments):
    return {"name": f"{backend}_sleep", "arguments": arguments, "_meta": {"progressToken": 1}}
