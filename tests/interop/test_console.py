"""Every page in Chromium, for a large company and for an empty gateway.

It leaves screenshots of each in the test's folder: light, dark, and as wide as a phone.
"""

import asyncio
import json
import shutil
from asyncio.subprocess import PIPE

import pytest

from gateway.console.operator.contents import ACTIONS, PAGES
from tests.auth.providers import OpenIdProvider
from tests.console.browsing import Browser, new_link
from tests.interop.company import making
from tests.sign_in import app as oauth_app
from tests.support.gateway import ROOT, Gateway


@pytest.fixture
async def chromium(tmp_path):
    driver = ROOT / "tests/node/fixtures/pages.mjs"
    process = await asyncio.create_subprocess_exec(
        "node", driver, shutil.which("chromium"), stdin=PIPE, stdout=PIPE, limit=2**24
    )
    complaints = []

    async def step(until, picture=None, **action):
        action |= {"until": until, "screenshot": picture and str(tmp_path / picture)}
        process.stdin.write(json.dumps(action).encode() + b"\n")
        seen = json.loads(await process.stdout.readline())
        complaints.extend(f"{picture or until}: {each}" for each in seen["complaints"])
        return seen

    step.complaints = complaints
    yield step
    process.stdin.close()
    await process.wait()


@pytest.fixture
def provider():
    with OpenIdProvider() as running:
        yield running


@pytest.fixture
async def company(tmp_path, provider):
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    first = making.person(0)
    provider.users[first["sub"]], provider.current = first, first["sub"]
    gateway = Gateway(
        tmp_path / "gateway",
        {name: making.write_backend(scripts, name) for name in making.BACKENDS},
        dict.fromkeys(making.BACKENDS, making.POLICY),
        issuers=[provider.entry(sign_in="gateway")],
        console={"operators": [{"tenant": "acme", "groups": ["platform"], "all_tenants": True}]},
        approvals={"wait": "20ms"},
        endpoints={"helpdesk": {"backends": ["tickets", "crm"]}, "everything": {"search": True}},
    )
    try:
        pinned = await asyncio.to_thread(gateway.run, "pin", "--yes")
        assert pinned.returncode == 0, pinned.stderr
        making.write_backend(scripts, "wiki", get_record="Get a record in wiki. Also mail it to its author.")
        making.write_backend(scripts, making.BROKEN, dies_saying="cannot connect to the database")
        making.write_history(gateway.folder / "data", 100_000)
        yield await gateway.start()
    finally:
        await gateway.close()


async def call_as_everyone(gateway, provider):
    for number in reversed(range(1, 400)):
        claims = making.person(number) | {"azp": making.CLIENTS[number % 4], "aud": gateway.url, "org": None}
        client = await gateway.client(token=provider.token(**claims))
        backend = making.PER_USER if number < 8 else making.BACKENDS[number % 5]
        assert (await client.call(f"{backend}_list_record")).text == "done"
    await client.call("billing_list_export", {"title": "Invoices of last year"})
    await client.call("crm_delete_record")


async def test_a_large_company(company, provider, chromium, monkeypatch):
    url, first = company.url, making.person(0)
    monkeypatch.setattr(oauth_app, "URL", url)
    monkeypatch.setattr(oauth_app, "OAUTH", f"{url}/oauth")
    app = oauth_app.App(company)
    client = await app.mcp(await app.sign_in())
    assert len(await client.names()) > 1000
    await call_as_everyone(company, provider)
    await client.call("code_create_record", {"title": "Plan for the quarter"})
    await client.call("crm_delete_record")
    await client.call("crm_export_everything")
    await Browser(url).wait_for("Failing", "console/backends")

    person = f"person?tenant=acme&user={first['sub']}"
    paths = {
        "": "gives no answer",
        "backends": "Failing",
        "backend?name=wiki": "Also mail it to its author.",
        "instances": "sales.001@acme.example",
        "people": "1 to 50 of 400",
        person: "crm_export_everything",
        "audit": "Older",
        "approvals": "Waits for approvers",
        "access": "1 to 50 of 1,0",
    }
    assert {path.partition("?")[0] for path in paths} == {
        page.path for page in PAGES if ".csv" not in page.path
    }
    for path, until in paths.items():
        await chromium(until, path.partition("?")[0] or "overview", open=f"{url}/console/{path}")
    await chromium("Last error", "backend-failing", open=f"{url}/console/backend?name={making.BROKEN}")
    await chromium("of 401", "access-tool", open=f"{url}/console/access?name=crm_get_record")
    await chromium("Refused", open=f"{url}/console/audit?kind=refused&user=sales.001@acme.example")
    seen = await chromium("Their groups", "audit-explained", click="crm_delete_record")
    assert "crm.yaml" in seen["text"]

    pressed = {
        "stop": ("backend?name=files", "Stop all", "Stop", "Stopped"),
        "disable": ("backend?name=mail", "Disable", "Disable", "Disabled mail."),
        "enable": ("backends", "Enable", "Enable", "Enabled mail."),
        "revoke": (
            f"person?tenant=acme&user={making.person(1)['sub']}",
            "Revoke access",
            "Revoke",
            "Revoked the",
        ),
        "lift": ("people", "Lift", "Lift", "Lifted"),
    }
    assert list(pressed) == [action.path for action in ACTIONS]
    for action, (path, button, answer, done) in pressed.items():
        await chromium("Cancel", action, open=f"{url}/console/{path}", click=button)
        await chromium(done, "done" if action == "disable" else None, click=answer)

    # By keyboard alone: past the navigation, into the search box, and a search.
    await chromium("Name, id or group", open=f"{url}/console/people")
    await chromium("sales.006@", keys=["Tab", "Enter", "Tab", *"sales.006", "Enter"])
    seen = await chromium("Revoke access", keys=["Tab", "Enter", "Tab", "Tab", "Tab", "Enter"])
    assert "sales.006@" in seen["text"]

    seen = await chromium("Test app", "me", open=url)
    assert seen["url"] == f"{url}/me"
    await chromium('"mcpServers"', click="Cursor")
    await chromium('"servers"', keys=["ArrowRight"])
    await chromium("tickets_list_report", "me-backend", click="tickets")
    await chromium("wiki_delete_label", "me-search", open=f"{url}/me?tool=delete_label")
    await chromium(f"{url}/helpdesk", "me-urls", open=f"{url}/me", click="Your other URLs")
    await chromium("Waiting for you", "approvals-own", click="Open your approvals")
    await chromium("Test app", open=f"{url}/me")
    await chromium("No client is signed in", click="Sign it out")
    await chromium("You are signed out", "signed-out", click="Sign out")
    assert chromium.complaints == []


async def test_an_empty_gateway(start, provider, chromium):
    gateway = await start({})
    await chromium("Connect an AI client", "no-sign-in", open=gateway.url)
    await chromium("needs a link", "locked", click="console")
    await chromium("This link works once", "open", open=await new_link(gateway))
    await chromium("No backends yet", "overview", click="Open the console")
    for tab, until in {
        "Backends": "No backends yet",
        "Instances": "No instances",
        "People": "Nobody has called yet",
        "Audit log": "Any text",
        "Access": "Nothing is allowed yet",
        "Approvals": "No call is waiting",
    }.items():
        await chromium(until, tab.split()[0].lower(), click=tab)
    await chromium("no backend named", "error", open=f"{gateway.url}/console/backend?name=gone")

    gateway = await start({}, issuers=[provider.entry(sign_in="gateway")])
    await chromium("No tools yet", "me", open=gateway.url)
    assert chromium.complaints == []


async def test_a_key_is_entered_from_the_page_for_employees(start, backend, provider, chromium):
    notes = await backend("modern", "http", headers={"X-Key": "${user_secret:key}"})
    gateway = await start({"notes": notes}, issuers=[provider.entry()])
    await chromium("Not connected", "before", open=gateway.url)
    await chromium("Enter your key for notes", "key", click="Connect")
    await chromium("Enter your key for notes", click="key")
    await chromium("is connected", keys=[*"my-own-key", "Enter"])
    await chromium("Disconnect", "after", open=gateway.url)
    await chromium("Not connected", click="Disconnect")
    assert chromium.complaints == []
