"""The compose stack with its tls profile, and nginx beside Caddy. The tests share it, in order."""

import asyncio
import itertools
import json
import os
import re
import ssl
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import jwt
import psutil
import pytest
import pytest_asyncio
import yaml
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.console.browsing import Browser, ToPort, text_of
from tests.deploy.stack import REPLICAS, Stack
from tests.support.backends import Scripted
from tests.support.clients import LegacyClient, ModernClient
from tests.support.gateway import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")
each_proxy = pytest.mark.parametrize("proxy", ["caddy", "nginx"])

DEPLOY = ROOT / "deploy"
URL = "http://localhost:8080/mcp"
NGINX_MAIN = """
daemon off; user daemon daemon; pid nginx.pid; events {}
http {
    access_log off; client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    include mcp-gateway.conf;
}
"""


class Running(Stack):
    async def up(self):
        assert self.start("setup").wait(60) == 0, self.log("setup")
        self.start("redis")
        self.start("prometheus", "prometheus")
        await eventually(lambda: self.is_healthy("redis"))
        await self.start_replicas(*REPLICAS)
        self.start("caddy")
        self.trust = ssl.create_default_context(cafile=self._start_nginx())
        self.trust.load_verify_locations(
            await eventually(lambda: next(self.root.glob("caddy/**/root.crt"), None))
        )
        self.token = self.execute("gateway", "mcp-gateway", "token", "--user", "me").stdout.strip()
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self.trust, family=2))
        for proxy in ("caddy", "nginx"):
            await eventually(lambda proxy=proxy: self._serves(proxy), 60)

    async def _serves(self, door):
        try:
            return (await (await self.client(door)).rpc("server/discover")).status == 200
        except aiohttp.ClientConnectionError:
            return False

    async def start_replicas(self, *names):
        for name in names:
            self.start(name)
        for name in names:
            await eventually(lambda name=name: self.processes[name].poll() or self.is_healthy(name), 60)
            assert self.processes[name].poll() is None, self.log(name)

    def _start_nginx(self):
        folder = self.path("nginx", "/etc/nginx")
        self.mount("nginx", DEPLOY / "nginx", folder)
        (folder / "nginx.conf").write_text(NGINX_MAIN)
        (folder / "tls").mkdir()
        making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
        making += " -addext subjectAltName=DNS:localhost -keyout key.pem -out fullchain.pem"
        subprocess.run(making.split(), cwd=folder / "tls", check=True, capture_output=True)
        self.start("nginx", "nginx", "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf")
        return folder / "tls" / "fullchain.pem"

    async def client(self, door, kind=ModernClient, token=None):
        base = (
            f"http://{REPLICAS[door]}:{self.ports['mcp']}"
            if door in REPLICAS
            else f"https://localhost:{self.ports[door]}"
        )
        client = kind(self.http, itertools.repeat(base + "/mcp"), token or self.token, {}, None)
        await client.connect()
        return client

    def edit(self, file, change):
        for name in REPLICAS:
            path = self.path(name, "/etc/mcp-gateway") / file
            path.write_text(change(path.read_text() if path.exists() else ""))

    def served(self, client):
        """How many calls of this OAuth client each replica has logged."""
        return [sum(line["client"] == client for line in self.audit_lines(name)) for name in REPLICAS]

    async def query(self, expression):
        address = f"http://127.0.0.1:{self.ports['prometheus']}/api/v1/query"
        async with self.http.get(address, params={"query": expression}) as response:
            answer = await response.json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]


@shared
async def stack():
    # pytest's own folders are closed to other users.
    root, umask = Path(tempfile.mkdtemp(prefix="stack-")), os.umask(0o22)
    root.chmod(0o755)
    stack = Running(root)
    try:
        await stack.up()
        yield stack
        await stack.http.close()
    finally:
        stack.close()
        os.umask(umask)


@shared
async def scripted(stack):
    """A backend that is added as an operator would: by editing the mounted files."""
    broken = [{"name": "broken", "inputSchema": {"type": "string"}}]
    backend = await Scripted(stack.root / "scripted", "modern", "http", {}, broken, {}).start()
    stack.edit(
        "gateway.yaml",
        lambda text: f"{text}  more: {json.dumps(backend.config)}\nmetrics: {{by_tenant: true}}\n",
    )
    stack.edit("policies/more.yaml", lambda _: 'backend: more\ntools: {big: {output_size: 1KiB}, "*": allow}')
    for name in REPLICAS:
        client = await stack.client(name)

        async def listed(client=client):
            return "sleep" in await client.names()

        await eventually(listed)
    yield backend
    backend.stop()


async def test_with_no_edits_a_token_opens_the_sample_and_nothing_else_does(stack):
    client = await stack.client("gateway")
    assert await client.names() == ["sample_echo", "sample_add", "sample_now"]
    assert (await client.call("sample_add", {"a": 2, "b": 3})).text == "5"
    assert (await client.call("sample_now", headers={"Authorization": None})).status == 401
    assert "NOAUTH" in stack.execute("redis", "redis-cli", "-p", "6379", "ping").stdout
    assert stack.execute("gateway", "mcp-gateway", "check").returncode == 0
    assert not re.search("WARNING|ERROR", stack.log("gateway"))
    [gateway] = psutil.Process(stack.processes["gateway"].pid).children()
    assert gateway.uids().effective != 0
    assert "CapEff:\t0000000000000000" in Path(f"/proc/{gateway.pid}/status").read_text()


async def test_with_no_provider_a_link_opens_the_console(stack):
    link = stack.execute("gateway", "mcp-gateway", "console").stdout.strip()
    assert link.startswith(f"{URL}/console/open?link=")
    async with Browser(URL, transport=ToPort(REPLICAS["gateway"], stack.ports["mcp"])) as browser:
        assert "1 backend on 2 replicas" in text_of(await browser.open_link(link))


async def test_secrets_are_made_once_and_differ(stack):
    def secrets():
        return [file.read_text() for file in sorted(stack.root.glob("volumes/*-secrets/*[dt]"))]

    first = secrets()
    assert stack.start("setup").wait(60) == 0
    assert secrets() == first and len(set(first)) == 5
    assert all(re.fullmatch("[0-9a-f]{64}", secret) for secret in first)


@each_proxy
async def test_a_session_takes_turns_on_both_replicas(stack, proxy):
    minted = stack.execute("gateway-2", "mcp-gateway", "token", "--user", "me", "--client", proxy)
    client = await stack.client(proxy, LegacyClient, minted.stdout.strip())
    for number in range(4):
        assert (await client.call("sample_echo", {"text": str(number)})).text == str(number)
    await eventually(lambda: stack.served(proxy) == [3, 3])


@each_proxy
async def test_an_event_is_not_held_back_and_a_disconnect_cancels(stack, scripted, proxy):
    client, cancelled = await stack.client(proxy), len(scripted.events("cancelled"))
    params = {"name": "sleep", "arguments": {"seconds": 100, "steps": 1}, "_meta": {"progressToken": 1}}
    answer = await client.begin("tools/call", params)
    await eventually(lambda: answer.params("notifications/progress"))
    assert not answer.ended
    answer.abort()
    await eventually(lambda: len(scripted.events("cancelled")) > cancelled)


@each_proxy
async def test_what_the_gateway_takes_passes_the_proxy(stack, scripted, proxy):
    client, text = await stack.client(proxy), "x" * 2**21
    assert (await client.call("echo", {"text": text}, {"X-Long": "x" * 30_000})).value == {"text": text}
    refused = await client.call("echo", headers={"Authorization": None})
    assert "resource_metadata" in refused.headers["WWW-Authenticate"]
    for path, status in (("/.well-known/oauth-protected-resource/mcp", 200), ("/metrics", 404)):
        assert (await client.send(method="GET", url=next(client.urls).replace("/mcp", path))).status == status


async def test_a_post_that_may_have_run_is_not_sent_again(stack, scripted):
    clients = [await stack.client(proxy) for proxy in ("caddy", "nginx")]
    for client in clients * 2:
        await client.call("echo")  # So that connections are reused, which proxies retry more readily.
    # With JSON alone, no byte of an answer has come when the replica dies.
    headers, marks = {"Accept": "application/json", "Idempotency-Key": "1"}, ["a", "b", "c", "d"]

    async def status_of(client, mark):
        params = {"name": "sleep", "arguments": {"seconds": 100, "mark": mark}}
        answer = await client.begin("tools/call", params, headers)
        answer.abort()
        return answer.status

    calls = [asyncio.create_task(call) for call in map(status_of, clients * 2, marks)]

    def arrived():
        return sorted(
            filter(None, (call["params"]["arguments"].get("mark") for call in scripted.seen("tools/call")))
        )

    await eventually(lambda: arrived() == marks)
    psutil.Process(stack.processes["gateway-2"].pid).children()[0].kill()
    await eventually(lambda: sum(call.done() for call in calls) == 2)

    async def survivor_serves_all():
        """Caddy 2.6, which is Debian's, cannot fail a POST over and must wait for its health check."""
        return {(await client.call("echo")).status for client in clients * 3} == {200}

    await eventually(survivor_serves_all)
    assert arrived() == marks
    assert not stack.is_healthy("gateway-2")
    scripted.stop()
    assert sorted(await asyncio.gather(*calls)) == [200, 200, 502, 502]
    await scripted.start()


@shared
async def keycloak(stack):
    """Keycloak's place is taken by a key, and a token with the claims that the realm's mappers name."""
    realm = json.loads((DEPLOY / "keycloak" / "mcp-realm.json").read_text().replace("${GATEWAY_URL}", URL))
    key, app = rsa.generate_private_key(65537, 2048), web.Application()

    async def keys(_):
        return web.json_response(
            {"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)]}
        )

    app.router.add_get(f"/realms/{realm['realm']}/protocol/openid-connect/certs", keys)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", stack.ports["keycloak"]).start()
    [scope] = realm["clients"][0]["defaultClientScopes"]
    mappers = {mapper["name"]: mapper["config"] for mapper in realm["clientScopes"][0]["protocolMappers"]}
    hostname = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["keycloak"][
        "environment"
    ]["KC_HOSTNAME"]
    claims = {"typ": "Bearer", "sub": "demo", "scope": scope, "exp": time.time() + 600}
    claims |= {
        "iss": f"{hostname}/realms/{realm['realm']}",
        "aud": mappers["audience"]["included.custom.audience"],
    }
    yield jwt.encode(claims, key, "RS256")
    await runner.cleanup()


async def test_the_keycloak_lines_of_the_config_fit_the_realm(stack, keycloak):
    stack.edit("gateway.yaml", lambda text: re.sub(r"# (- issuer|  )", r"\1", text))
    await stack.start_replicas("gateway-2")
    assert (
        await (await stack.client("gateway-2", token=keycloak)).call("sample_echo", {"text": "in"})
    ).text == "in"


@shared
async def mishaps(stack, scripted, keycloak):
    """Something for each panel to show. It comes early, since a rate takes two scrapes."""
    client = await stack.client("gateway-2")
    await client.names()
    await client.call("invented")
    await client.call("big", {"size": 5000})
    await client.call("reply", {"result": {"content": [], "isError": True}})
    await client.call("sample_now")
    for process in psutil.Process(stack.processes["gateway-2"].pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.cmdline()[1:] == ["-m", "gateway.sample"]:
                process.kill()
    stack.edit("gateway.yaml", lambda text: text + "\n")


async def test_a_replica_that_stops_behind_caddy_loses_no_call(stack, mishaps):
    client = await stack.client("caddy")
    stopping = stack.processes["gateway"]

    async def load():
        while stopping.poll() is None:
            assert (await client.call("sleep", {"seconds": 0.1})).text == "done"

    stopping.terminate()
    await asyncio.gather(load(), load(), load())
    assert stopping.returncode == 0
    await stack.start_replicas("gateway")


def selectors(expression):
    """Those of a rule, for any outcome: test_alerts.py tries the failures."""
    for name, matchers in re.findall(r"\b(up|mcp_gateway_\w+)\b(\{.*?\})?", expression):
        yield name + re.sub(r'outcome=~?"[^"]*"', 'outcome!=""', matchers)


async def test_every_dashboard_and_alert_query_finds_data(stack, mishaps):
    panels = json.loads((DEPLOY / "grafana" / "dashboards" / "gateway.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]
    rules = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())["groups"][0]["rules"]
    queries += (selector for rule in rules for selector in selectors(rule["expr"]))

    queries.append("count(up == 1) == 2")

    async def all_found():
        queries[:] = [query for query in queries if not await stack.query(query)]
        print(queries)
        await asyncio.sleep(0.5 if queries else 0)
        return not queries

    await eventually(all_found, 60)
    for rule in rules:
        await stack.query(rule["expr"])
    for name in REPLICAS:
        assert "Traceback" not in stack.log(name), re.sub(r"(?m)^\{.*\n", "", stack.log(name))


async def test_nginx_uses_a_replica_that_is_just_back_when_the_other_stops(stack):
    client = await stack.client("nginx")
    for name in REPLICAS:
        psutil.Process(stack.processes[name].pid).children()[0].kill()
        stack.processes[name].wait()
        for _ in range(2):  # One of these finds the replica gone.
            assert (await client.rpc("server/discover")).status == 200
        await stack.start_replicas(name)
