"""The operator's console, in plain requests. tests/interop/test_console.py has it in a browser."""

import asyncio
import csv
import io
import time
from unittest.mock import Mock

import pytest
import yaml

from gateway.base.sealing import Sealer
from gateway.cluster.memory import MemoryStore
from gateway.config.reader import ConfigError
from gateway.config.settings import load_settings
from gateway.console.operator.contents import ACTIONS, PAGES
from gateway.ops.console_links import ConsoleLinks, LinkRequest
from gateway.ops.operator import Operator, OutOfReach
from tests.console.browsing import Browser, csrf_of, link_in, new_link, text_of
from tests.ops.helpers import history, run
from tests.sandbox.hosting import probe, put
from tests.sign_in.app import URL, Network
from tests.support.waiting import eventually

MARKUP = "<script>alert(1)</script>\"'><img src=x>"
REVERSED = "safe\u202etxt.exe"
SECRET = "sk-live-4eC39HqLyjWDarjtT1zdp7dc"


async def every_page(browser, **query):
    return [await browser.get(f"console/{each.path}", params=query) for each in (*PAGES, *ACTIONS)]


async def test_only_a_link_opens_the_console_and_only_once(start, backend):
    gateway = await start({"tools": await backend("modern", "http")})
    stranger = Browser(gateway.url, headers={"Authorization": f"Bearer {gateway.token()}"})
    for page in await every_page(stranger, name="tools", backend="tools"):
        assert page.status_code == 403
        assert "mcp-gateway console" in page.text
    for action in ACTIONS:
        assert (await stranger.post(f"console/{action.path}?backend=tools&tenant=acme")).status_code == 403
    assert (await stranger.post("console/open", data={"link": gateway.token()[:200]})).status_code == 400

    link, operator = await new_link(gateway), Browser(gateway.url)
    assert "Open the console" in await stranger.read(link)  # A preview does not use it up.
    overview = await operator.open_link(link)
    assert "No calls in the last 24 hours" in text_of(overview)
    assert (await stranger.open_link(link)).status_code == 400
    assert (await stranger.get(link)).status_code == 400
    assert (await operator.get(link)).url == overview.url
    line = await gateway.audited(method="admin/console", detail="opened the console by a link")
    assert line["user"].startswith("operator:")
    assert link.partition("=")[2] not in gateway.log + str(gateway.audit_lines())

    cookie = overview.history[0].headers["Set-Cookie"]
    assert {"HttpOnly", "Max-Age=1800", "SameSite=lax"} <= set(cookie.split("; "))
    for page in await every_page(operator, name="tools", backend="tools"):
        policy = page.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'; style-src 'sha256-")
        assert "frame-ancestors 'none'; form-action 'self'" in policy
        assert page.headers["Cache-Control"] == "no-store"
        assert page.status_code in (200, 400)

    disable, form = "console/disable?backend=tools", csrf_of(overview)
    assert (await operator.post(disable)).status_code == 403
    assert (await operator.post(disable, data={"csrf_token": "x"})).status_code == 403
    assert (await operator.post(disable, data=form, headers={"Origin": "https://x.test"})).status_code == 403
    assert "echo" in await (await gateway.client()).names()

    for query in ({"page": "9" * 50}, {"page": "-1", "period": "x", "done": "x"}, {"before": "nan"}):
        assert {page.status_code for page in await every_page(operator, **query)} <= {200, 400}
    assert "Disabled" not in await operator.read("console", done="Disabled tools.")

    copied = dict(operator.cookies)
    assert "signed out" in text_of(await operator.post("console/sign-out", data=form))
    assert (await Browser(gateway.url, cookies=copied).get("console")).status_code == 403


async def test_a_link_lasts_five_minutes(monkeypatch):
    links = ConsoleLinks(URL, MemoryStore(), Sealer(["x" * 32]), Mock())
    with pytest.raises(OutOfReach):
        await links.make(Operator("acme/alice", "acme"), LinkRequest())
    first, second = [(await links.make(Operator("root"), LinkRequest())).url.split("=")[1] for _ in range(2)]
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 290)
    assert await links.redeem(first, "") == "root"
    monkeypatch.setattr(time, "time", lambda: now + 301)
    assert await links.redeem(second, "") is None


async def test_the_buttons_work_on_every_replica(start_cluster, backend):
    cluster = await start_cluster({"tools": await backend()}, url=URL)
    operator = Browser(URL, transport=Network(cluster))
    await operator.open_link(await new_link(cluster.replicas[0]))
    alice = await cluster.client(client="cursor")
    assert (await alice.call("echo")).result
    person = "console/person?tenant=acme&user=alice"
    await operator.wait_for("echo", person)
    assert "on 2 replicas" in await operator.read("console")

    stopped = await operator.press(await operator.get(person), "Stop")
    assert "Stopped 1 instance of tools." in text_of(stopped)
    assert stopped.url.path == "/mcp/console/person"

    page = await operator.press(
        await operator.get("console/backend?name=tools&tool=echo"), "Disable this tool"
    )
    for _ in cluster.replicas:
        assert "echo" not in await alice.names()
    await operator.press(page, "Enable")
    page = await operator.press(page, "Disable")
    assert await alice.names() == []
    await operator.press(page, "Enable")
    assert "echo" in await alice.names()

    for button in ("Revoke for this person", "Revoke this token", "Revoke access"):
        page = await operator.press(await operator.get(person), button)
        assert (await alice.call("echo")).status == 401
        await operator.press(page, "Lift")
        assert (await alice.call("echo")).status == 200
    await operator.wait_for("lifted the revocation", "console/audit", kind="actions")
    assert "tools/call" not in await operator.read("console/audit", kind="actions")
    assert "console audit" not in await operator.read("console/audit")  # It would show mostly itself.

    elsewhere = await operator.get("console/enable", params={"backend": "tools", "back": "../../x"})
    assert link_in(elsewhere, "Cancel") == f"{URL}/console"


async def test_text_stays_text_and_no_secret_is_shown(start, backend):
    odd = {"name": "odd", "description": f"{MARKUP}\x1b[2J {SECRET}", "inputSchema": {"type": "object"}}
    tools = await backend(tools=[odd], env={"API_KEY": SECRET})
    name = "a<b>&c"
    policy = {"tools": {"echo": {"audit": ["note"]}, "odd": {"groups": [MARKUP]}}}
    gateway = await start({name: tools}, {name: policy})
    user = "=cmd|' /C calc'!A0"
    token = gateway.token(user, groups=[MARKUP], client=MARKUP, claims={"api_key": SECRET})
    client = await gateway.client(token=token)
    await client.call("echo", {"note": MARKUP + REVERSED, "other": SECRET})
    await client.call(MARKUP)

    operator = Browser(gateway.url)
    await operator.open_link(await new_link(gateway))
    await operator.wait_for("Refused " + MARKUP, "console/person", tenant="acme", user=user)
    pages = [
        *await every_page(operator),
        *await every_page(operator, name=name, backend=name, tenant="acme", user=user),
        *await every_page(operator, name=MARKUP, text=MARKUP, tool=MARKUP, backend=MARKUP, back=MARKUP),
    ]
    for page in pages:
        assert SECRET not in page.text and token not in page.text
        assert "\u202e" not in page.text
        if page.headers["Content-Type"].startswith("text/html"):
            assert "<script" not in page.text and "<img" not in page.text and "<b>" not in page.text
    assert MARKUP + r"\x1b[2J" in await operator.read("console/backend", name=name)
    assert r"safe\u202etxt.exe" in await operator.read("console/audit", tool="echo")

    for path in ("console/audit.csv?kind=calls", "console/access.csv?by=tool&name=echo"):
        export = await operator.get(path)
        assert export.headers["Content-Disposition"].startswith("attachment")
        users = {row["user"] for row in csv.DictReader(io.StringIO(export.content.decode("utf-8-sig")))}
        assert users - {""} == {"'" + user}


async def test_an_operator_who_signs_in_is_confined_to_their_tenant(provider, start, backend):
    provider.users |= {
        "olga": {"groups": ["platform"], "email": "it@acme.example"},
        "root": {"groups": ["platform", "sre"]},
    }
    operators = [
        {"tenant": "acme", "groups": ["platform"]},
        {"tenant": "acme", "groups": ["sre"], "all_tenants": True},
        {"tenant": "globex", "groups": ["staff"], "all_tenants": True},
    ]
    gateway = await start(
        {"common": await backend(), "payroll": await backend("modern", "http", prefix="payroll_")},
        {
            "payroll": {
                "defaults": {"tenants": ["globex"]},
                "tools": {"echo": "allow", "fail": {"approve": {"groups": ["hr"]}}},
            }
        },
        approvals={"wait": "20ms"},
        issuers=[provider.entry(), {"issuer": "local", "tenant": "globex"}],
        console={"operators": operators},
    )
    alice = await gateway.client(token=provider.token(sub="alice", aud=gateway.url))
    hank = await gateway.client(user="hank", tenant="globex")
    for client, tool in ((alice, "echo"), (hank, "echo"), (hank, "payroll_echo")):
        assert (await client.call(tool)).result
    await alice.call("other")
    await hank.call("payroll_fail")

    async def signed_in(user):
        provider.current, browser = user, Browser(gateway.url)
        return browser, await browser.get("console")

    employee, refused = await signed_in("alice")  # Her group has that name in another tenant.
    assert "not an operator" in refused.text
    await gateway.audited(user="alice", outcome="not_operator")
    await eventually(lambda: history(gateway, "--outcome", "not_operator"))
    assert "alice@acme.example" in (await run(gateway, "audit", "--outcome", "not_operator")).stdout
    assert {page.status_code for page in await every_page(employee, backend="common")} == {403}
    form = csrf_of(await employee.get("me"))
    assert (await employee.post("console/disable?backend=common", data=form)).status_code == 403

    root, overview = await signed_in("root")
    await root.wait_for("payroll_echo", "console/person", tenant="globex", user="hank")
    assert "hank" in await root.read("console/instances")
    assert "fail on payroll hank" in await root.read("console/approvals")

    olga, overview = await signed_in("olga")
    assert "Operator of acme" in text_of(overview) and "Calls2in the last" in text_of(overview)
    assert "alice" in await olga.read("console/instances")
    for page in (*await every_page(olga), *await every_page(olga, name="common")):
        for foreign in ("globex", "hank", "payroll", "Replicas"):
            assert foreign not in page.text, page.url
    for page in await every_page(olga, tenant="globex", user="hank", backend="common"):
        assert "payroll" not in page.text and "Last called" not in page.text
    assert (await olga.get("console/backend?name=payroll")).status_code == 400
    for action in ACTIONS:
        path = f"console/{action.path}?backend=common&tenant=globex&user=hank"
        assert (await olga.post(path, data=csrf_of(overview))).status_code == 403

    await olga.post("console/disable?backend=common", data=csrf_of(overview))
    assert await alice.names() == []
    assert "echo" in await hank.names()
    await gateway.audited(method="admin/disable", user="operator:acme/olga", name="it@acme.example")

    # The session of a link is no user's, and a user's is no link's.
    by_link = Browser(gateway.url)
    await by_link.open_link(await new_link(gateway))
    assert (await by_link.get("me", follow_redirects=False)).status_code == 303
    swapped = {"mcp-gateway-operator": employee.cookies["mcp-gateway-session"]}
    assert (
        await Browser(gateway.url, cookies=swapped).get("console", follow_redirects=False)
    ).status_code == 303

    checked = await asyncio.to_thread(gateway.run, "check")
    assert "no issuer with `login` has the tenant 'globex'" in checked.stdout + checked.stderr
    del operators[0]
    await gateway.reloading(gateway.write_config)
    assert (await olga.get("console")).status_code == 403


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"groups": ["platform"]}, "tenant"),
        ({"tenant": "acme"}, "everyone in the tenant"),
        ({"tenant": "acme", "unless": {"groups": ["guests"]}}, "everyone in the tenant"),
        ({"tenant": "acme", "groups": ["a"], "scopes": ["admin"]}, "has no scopes"),
        ({"tenant": "acme", "clients": ["a"]}, "has no clients"),
        ({"tenant": "acme", "tenants": ["acme"]}, "so remove `tenants`"),
    ],
)
def test_an_entry_that_could_admit_too_many_does_not_load(tmp_path, entry, message):
    config = {"url": URL, "issuers": [{"issuer": "local"}], "console": {"operators": [entry]}}
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(ConfigError, match=message):
        load_settings(tmp_path / "gateway.yaml")


async def test_a_refusal_by_the_sandbox_is_shown_until_the_backend_is_changed(start, tmp_path):
    notes = put(tmp_path / "docs/notes.txt")
    gateway = await start({"one": probe()})
    operator = Browser(gateway.url)
    await operator.open_link(await new_link(gateway))
    client = await gateway.client()
    await client.call("one_attempt", {"code": f"open('{notes}')", "or_fail": True})
    await eventually(lambda: "the sandbox did not let it" in gateway.log)
    page = await operator.read("console/backend", name="one")
    assert f'The sandbox did not let it read "{notes}". To allow it' in page

    gateway.config["backends"]["one"]["sandbox"] = {"read": [str(notes)]}
    await gateway.reloading(gateway.write_config)
    assert "did not let it" not in await operator.read("console/backend", name="one")
