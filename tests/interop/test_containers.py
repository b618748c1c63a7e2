"""The Dockerfile and docker-compose.yml, built and run by the commands of docs/compose.md.

They run on Docker if its daemon answers, and otherwise on a Podman of their own.
The tests share one stack, in order. It begins as the first release, and is then upgraded.
"""

import asyncio
import base64
import hashlib
import html
import itertools
import json
import re
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import parse_qs, urljoin, urlsplit

import aiohttp
import pytest

from tests.interop.containers.compose import Checkout, MovedPorts
from tests.interop.containers.docker import Docker, docker_answers
from tests.interop.containers.images import base_images
from tests.interop.containers.podman import Podman
from tests.support.clients import LegacyClient, ModernClient
from tests.support.gateway import ROOT
from tests.support.waiting import eventually

URL = "http://localhost:8080/mcp"
HTTPS_URL = "https://localhost/mcp"
DEFAULT_SERVICES = ("setup", "gateway", "redis", "prometheus")
SLOW = 240
TRACED = """
COMPOSE_PROFILES=tls
GATEWAY_TARGET=gateway
GATEWAY_PACKAGES=otel
OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318
"""
# Receives spans until one is of a call of `sample_add`.
COLLECTOR = """
from http.server import BaseHTTPRequestHandler, HTTPServer
received = bytearray()
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        received.extend(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
server = HTTPServer(("127.0.0.1", 4318), Handler)
while b"tools/call sample_add" not in received:
    server.handle_request()
print("received")
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    kind = Docker if docker_answers() else Podman
    print(f"Using {kind.__name__}.")
    engine = kind(tmp_path_factory.mktemp("engine"))
    try:
        engine.start()
        yield engine
    finally:
        engine.stop()


@pytest.fixture(scope="module")
def stack(engine, tmp_path_factory):
    """Later tests' images are built while the earlier ones run."""
    folder = tmp_path_factory.mktemp("checkouts")
    images, ports = base_images(engine), MovedPorts()
    old = Checkout(engine, images, ports, folder / "old", release=True)
    new = Checkout(engine, images, ports, folder / "new")
    traced = Checkout(engine, images, ports, folder / "traced")
    (traced.folder / ".env").write_text(TRACED)
    with ThreadPoolExecutor(2) as pool:
        yield SimpleNamespace(
            ports=ports,
            old=old,
            new=new,
            traced=traced,
            old_built=pool.submit(old.build, *DEFAULT_SERVICES),
            new_built=pool.submit(new.build, *DEFAULT_SERVICES, "caddy"),
            traced_built=pool.submit(traced.build, "gateway"),
            keycloak_built=pool.submit(new.build, "keycloak"),
        )
    print(new.compose("--profile=*", "logs", "--tail=40", check=False))
    new.compose("--profile=*", "down", "--volumes", "--timeout=0")


@pytest.fixture
async def http(engine, stack):
    with engine.network():
        connector = aiohttp.TCPConnector(force_close=True, resolver=stack.ports)
        async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
            yield session


@pytest.fixture
async def https(http, stack):
    """A session that trusts Caddy's own authority, with the `tls` profile running."""
    stack.new.up("--profile=tls")
    read_root = ("exec", "-T", "caddy", "cat", "/data/caddy/pki/authorities/local/root.crt")
    pem = await eventually(lambda: stack.new.compose(*read_root, check=False), SLOW)
    await eventually(lambda: stack.new.is_healthy("gateway-2"), SLOW)
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cadata=pem), resolver=stack.ports)
    async with aiohttp.ClientSession(connector=connector) as session:
        await until_it_answers(session, HTTPS_URL, 401)
        yield session


def token_for(checkout, user="me"):
    return checkout.execute("gateway", "mcp-gateway", "token", "--user", user, "--ttl", "12h")


async def connect(http, token, kind=ModernClient, url=URL):
    client = kind(http, itertools.repeat(url), token, {}, None)
    await client.connect()
    return client


async def until_it_answers(http, url, status, **options):
    async def answers():
        await asyncio.sleep(0.3)
        try:
            async with http.get(url, **options) as response:
                return response.status == status
        except aiohttp.ClientError:
            return False

    await eventually(answers, SLOW)


async def until_listed(client, *names):
    async def is_listed():
        await asyncio.sleep(0.5)
        return set(names) <= {tool["name"] for tool in (await client.rpc("tools/list")).result["tools"]}

    await eventually(is_listed, SLOW)


async def test_an_upgrade_from_the_first_release_keeps_tokens_sessions_and_revocations(stack, http):
    stack.old_built.result()
    stack.old.up()
    await until_it_answers(http, URL, 401)
    kept, revoked = token_for(stack.old), token_for(stack.old, "leaver")
    stack.old.execute("gateway", "mcp-gateway", "revoke", "--tenant", "local", "--user", "leaver")
    session = await connect(http, kept, LegacyClient)
    assert (await session.call("sample_echo", {"text": "before"})).text == "before"

    stack.new_built.result()
    assert "OK" in stack.new.compose("run", "--rm", "--no-deps", "gateway", "check")
    stack.new.up()
    await until_it_answers(http, URL, 401)
    assert stack.new.execute("gateway", "git", "--version")  # Only the new image has it.
    assert (await session.call("sample_echo", {"text": "after"})).text == "after"
    assert (await (await connect(http, revoked)).rpc("tools/list")).status == 401


async def test_from_nothing_to_a_tool_call_in_two_commands(stack, http):
    stack.new.compose("down", "--volumes", "--timeout=0")
    stack.token = stack.new.follow("Docker Compose").strip()
    await until_it_answers(http, URL, 401)
    client = await connect(http, stack.token)
    assert (await client.call("sample_add", {"a": 2, "b": 3})).value == 5
    await eventually(lambda: stack.new.is_healthy("gateway"), SLOW)
    assert any(line["method"] == "tools/call" for line in stack.new.audit_lines("gateway"))
    assert stack.new.execute("gateway", "mcp-gateway", "check", "--live").splitlines()[-1].startswith("OK")
    assert "sample" in stack.new.execute("gateway", "mcp-gateway", "status")

    status = stack.new.execute("gateway", "cat", "/proc/self/status")
    for line in ("Uid:\t10001", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in status
    assert "gateway.json" in stack.new.execute("gateway", "ls", "/opt/mcp-gateway/share/mcp-gateway/schemas")


async def test_a_backup_brings_back_tokens_sessions_and_revocations(stack, http):
    session = await connect(http, stack.token, LegacyClient)
    before, after = token_for(stack.new, "left-before"), token_for(stack.new, "left-after")
    revoke = ("revoke", "--tenant", "local", "--force", "--user")
    stack.new.execute("gateway", "mcp-gateway", *revoke, "left-before")
    stack.new.follow("Backup")

    stack.new.compose("down", "--volumes", "--timeout=0")
    stack.new.follow("Restore")
    stack.new.compose("run", "--rm", "gateway", *revoke, "left-after")
    stack.new.up()
    await until_it_answers(http, URL, 401)
    assert (await session.call("sample_echo", {"text": "restored"})).text == "restored"
    for token in (before, after):
        assert (await (await connect(http, token)).rpc("tools/list")).status == 401


async def test_a_large_call_is_handled_by_a_worker_process(stack, http):
    text = "large " * 500_000
    client = await connect(http, stack.token)
    assert (await client.call("sample_echo", {"text": text})).text == text
    assert "gateway.workers" in stack.new.execute("gateway", "sh", "-c", "cat /proc/[0-9]*/cmdline || true")


async def test_npx_and_uvx_backends_need_only_an_edit_of_the_config(stack, http):
    stack.new.execute("gateway", "git", "init", "--initial-branch=trunk", "/tmp/repository")
    memory = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-memory"]}
    stack.new.add_backend("memory", memory | {"env": {"MEMORY_FILE_PATH": "{data}/memory.jsonl"}})
    # As docs/recipes.md has it, since the image's Git is too old for a later GitPython.
    git = {"command": "uvx", "args": ["--with", "gitpython<3.3", "mcp-server-git"]}
    stack.new.add_backend("git", git | {"sandbox": {"write": ["/tmp/repository"]}})
    client = await connect(http, stack.token)
    await until_listed(client, "memory_read_graph", "git_git_status")
    entity = {"name": "Ada", "entityType": "person", "observations": []}
    assert "Ada" in (await client.call("memory_create_entities", {"entities": [entity]})).text
    assert "Ada" in (await client.call("memory_read_graph", {})).text
    assert "On branch trunk" in (await client.call("git_git_status", {"repo_path": "/tmp/repository"})).text


async def test_the_sandbox_and_its_network_rules_hold_in_the_container(stack, http):
    shutil.copy(ROOT / "tests" / "sandbox" / "probe.py", stack.new.config_folder)
    probe = {"command": "python3", "args": ["/etc/mcp-gateway/probe.py"]}
    stack.new.add_backend("default", probe)
    stack.new.add_backend("listed", probe | {"sandbox": {"network": ["prometheus:9090"]}})
    stack.new.add_backend("open", probe | {"sandbox": {"network": True}})
    client = await connect(http, stack.token)
    await until_listed(client, "default_attempt", "listed_attempt", "open_attempt")

    async def attempt(backend, code):
        return (await client.call(f"{backend}_attempt", {"code": code})).value

    async def connecting(backend, host, port):
        return await attempt(backend, f"socket.create_connection(({host!r}, {port}), 20).getpeername()[1]")

    for secret in ("/run/secrets/gateway/secret", "/etc/mcp-gateway/gateway.yaml"):
        assert await attempt("default", f"open({secret!r}).read()") == "EACCES"
    assert await attempt("default", "os.listdir('/var/lib/mcp-gateway')") == "EACCES"
    assert await connecting("listed", "prometheus", 9090) == 9090
    assert await connecting("open", "prometheus", 9090) == 9090
    assert await connecting("default", "prometheus", 9090) == "EACCES"
    for host, port in (("redis", 6379), ("gateway", 9464), ("127.0.0.1", 8080)):
        assert await connecting("open", host, port) == "EACCES"


async def test_the_console_link_signs_an_operator_in(stack, http):
    link = re.search(r"http://\S+", stack.new.execute("gateway", "mcp-gateway", "console"))[0]
    browser = Browser(http)
    page = await browser.submit_form(await browser.open(link))
    assert page.status == 200
    assert "sample" in page.text


async def test_the_tls_profile_serves_a_session_from_both_replicas(stack, http, https):
    https.headers["X-Forwarded-For"] = "198.51.100.1"
    client = await connect(https, token_for(stack.new, "remote"), LegacyClient, HTTPS_URL)

    async def addresses_on_both():
        for _ in range(2):  # One replica has the child, and the other passes the call on.
            assert not (await client.call("memory_read_graph", {})).result.get("isError")
        logs = [stack.new.audit_lines(name) for name in ("gateway", "gateway-2")]
        seen = [{line["address"] for line in log if line.get("user") == "remote"} for log in logs]
        return all(seen) and set.union(*seen)

    (address,) = await eventually(addresses_on_both, SLOW)
    code = "socket.create_connection(('gateway-2', 8080), 20)"
    first = await connect(http, stack.token)
    assert (await first.call("open_attempt", {"code": code})).value == "EACCES"
    # It is the client's, as Caddy saw it: neither Caddy's own nor the one that the client made up.
    assert address not in ("198.51.100.1", *stack.new.execute("caddy", "hostname", "-i").split())


async def test_prometheus_scrapes_both_replicas(stack):
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"

    def scraped():
        url = "http://prometheus:9090/api/v1/query?query=mcp_gateway_redis_up==1"
        series = json.loads(stack.new.execute("gateway", "python3", "-c", fetch, url))["data"]["result"]
        return {each["metric"]["instance"] for each in series} == {"gateway:9464", "gateway-2:9464"}

    await eventually(scraped, SLOW)


async def test_the_replicas_are_replaced_in_turn_and_no_call_fails(stack, https):
    stack.traced_built.result()
    client = await connect(https, stack.token, LegacyClient, HTTPS_URL)
    replacing = asyncio.create_task(asyncio.to_thread(stack.traced.follow, "With no interruption"))
    while not replacing.done():
        assert (await client.call("sample_echo", {"text": "meanwhile"})).text == "meanwhile"
        await asyncio.sleep(0.2)
    replacing.result()
    for replica in ("gateway", "gateway-2"):  # Only the stage `gateway` lacks Git.
        assert stack.traced.execute(replica, "sh", "-c", "command -v git || echo none") == "none"


async def test_the_otel_image_sends_traces(stack, http):
    collector = ("gateway", "timeout", str(SLOW), "python3", "-c", COLLECTOR)
    collecting = asyncio.create_task(asyncio.to_thread(stack.traced.execute, *collector))
    client = await connect(http, stack.token)
    while not collecting.done():
        assert (await client.call("sample_add", {"a": 2, "b": 3})).value == 5
        await asyncio.sleep(0.5)
    assert collecting.result() == "received"


async def test_the_keycloak_profile_signs_its_demo_user_in(stack, http):
    stack.keycloak_built.result()
    stack.new.compose("--profile=tls", "stop", "--timeout=0", "gateway-2", "caddy")
    stack.new.edit_config(lambda text: re.sub(r"(?m)^  # (- |  )", r"  \1", text))
    stack.new.up("--profile=keycloak")
    stack.new.compose("restart", "gateway")
    password = stack.new.execute("keycloak", "cat", "/run/secrets/keycloak/demo-password")
    issuer = "http://localhost:8081/realms/mcp"
    await until_it_answers(http, issuer, 200)

    verifier = "v" * 50
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    common = {"client_id": "mcp-client", "redirect_uri": "http://localhost:7777/callback"}
    asked = {"response_type": "code", "code_challenge": challenge, "code_challenge_method": "S256"}
    browser = Browser(http, stop_at=common["redirect_uri"])
    login = await browser.open(f"{issuer}/protocol/openid-connect/auth", params=common | asked)
    consent = await browser.submit_form(login, username="demo", password=password)
    back = await browser.submit_form(consent, accept="Yes")
    (code,) = parse_qs(urlsplit(back.url).query)["code"]
    form = common | {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
    async with http.post(f"{issuer}/protocol/openid-connect/token", data=form) as response:
        client = await connect(http, (await response.json())["access_token"])

    async def is_admitted():  # The gateway may have asked for the keys before Keycloak was up.
        return (await client.rpc("server/discover")).status == 200

    await eventually(is_admitted, SLOW)
    assert (await client.call("sample_echo", {"text": "signed in"})).text == "signed in"


class Browser:
    """Follows redirects and sends forms. Like a real one, it sends Secure cookies to localhost."""

    def __init__(self, http, stop_at=None):
        self._http, self._stop_at, self._cookies = http, stop_at, {}

    async def open(self, url, method="GET", **options):
        if self._stop_at and url.startswith(self._stop_at):
            return SimpleNamespace(url=url)
        headers = {"Cookie": "; ".join(f"{name}={value}" for name, value in self._cookies.items())}
        if method == "POST":
            headers["Origin"] = urljoin(url, "/").rstrip("/")
        async with self._http.request(method, url, headers=headers, allow_redirects=False, **options) as got:
            self._cookies |= {name: cookie.value for name, cookie in got.cookies.items()}
            if "Location" in got.headers:
                return await self.open(urljoin(url, got.headers["Location"]))
            return SimpleNamespace(url=url, status=got.status, text=await got.text())

    async def submit_form(self, page, **fields):
        action = re.search(r'<form[^>]* action="([^"]*)"', page.text)
        hidden = re.findall(r'<input type="hidden"[^>]* name="([^"]*)" value="([^"]*)"', page.text)
        values = {name: html.unescape(value) for name, value in hidden} | fields
        return await self.open(
            urljoin(page.url, html.unescape(action[1]) if action else ""), "POST", data=values
        )
