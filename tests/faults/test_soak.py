"""Mixed traffic of two tenants, with aborts, killed children and reloads. SOAK_CALLS sets its length.

It has every feature that keeps state or holds a resource: tokens that the gateway issues, search, flow marks,
approvals, outside checks, pages and audit search, the sandbox's supervisor, and worker processes.
"""

import asyncio
import contextlib
import itertools
import os
import random
from collections import Counter, deque

import psutil
import pytest

from gateway.workers.pool import MAX_WORKERS
from tests.auth.providers import OpenIdProvider
from tests.endpoints.helpers import tool
from tests.faults.soak import CARD, TENANTS, Account, Caller, tour
from tests.sign_in.app import URL
from tests.support.services import Service
from tests.support.waiting import eventually

CALLS = int(os.environ.get("SOAK_CALLS", 4000))
SECONDS_BETWEEN_TOURS = 4
SHARED_POLICY = {
    "tools": {
        "*": "allow",
        "fetch": {"untrusted": True, "private": True},
        "send": {"outbound": True},
        "scan": {"checks": ["scanner"]},
        "pay": {"approve": {"groups": ["managers"]}},
    },
    "resources": {"*": "allow"},
}


@pytest.fixture
def provider():
    with OpenIdProvider() as running:
        yield running


@pytest.fixture
async def services():
    """The outside check, then a port that children may reach, and then one that they may not."""

    def scan(posted):
        return {"allow": True, "redact": [CARD] if CARD.encode() in posted.raw else []}

    async with Service(scan) as scanner, Service() as allowed, Service() as forbidden:
        scanner.posted = deque(maxlen=1)
        yield scanner, allowed, forbidden


@pytest.fixture
async def gateway(backend, start, provider, services):
    scanner, allowed, _ = services
    quiet = {"quirks": {"no_journal": True}, "idle": "2s"}
    sandbox = {"network": [f"127.0.0.1:{allowed.port}"]}
    labelled = [tool(name) for name in SHARED_POLICY["tools"] if name != "*"]
    servers = {
        "own": await backend("legacy", prefix="own_", tools=[tool("dial")], sandbox=sandbox, **quiet),
        "asking": await backend("legacy", prefix="asking_", **quiet),
        "tenant": await backend("modern", prefix="tenant_", isolation="tenant", **quiet),
        "shared": await backend(
            "modern", "http", prefix="shared_", isolation="shared", tools=labelled, **quiet
        ),
    }
    check = {"type": "webhook", "url": scanner.url, "secret": "s3cret", "stages": ["arguments", "result"]}
    return await start(
        servers,
        {"shared": SHARED_POLICY},
        url=URL,
        issuers=[provider.entry(sign_in="gateway", tenant=None, tenant_claim="org", tenants=list(TENANTS))],
        limits={"user_rate": "99999/s", "tenant_rate": "99999/s"},
        endpoints={"search": {"search": True}},
        checks={"scanner": check | {"timeout": "30s"}},
        approvals={"wait": "20ms"},
        console={"operators": [{"tenant": tenant, "groups": ["managers"]} for tenant in TENANTS]},
    )


def descendants_running(gateway, program):
    found = []
    for child in gateway.descendants():
        with contextlib.suppress(psutil.Error):
            if program in " ".join(child.cmdline()):
                found.append(child)
    return found


async def resources_apart_from_workers(gateway):
    """A worker stays for two minutes after its last job, and so does the socket to it."""
    resources, workers = await gateway.resources(), len(descendants_running(gateway, "gateway.workers"))
    assert workers <= MAX_WORKERS
    return resources | {name: resources[name] - workers for name in ("descriptors", "processes")}


@pytest.mark.timeout(180 + CALLS // 50)
async def test_nothing_is_misdelivered_unaudited_or_left_behind(gateway, provider, services):
    outcomes, chance = Counter(), random.Random(1)
    users = [Account(gateway, provider, tenant, user) for user in ("alice", "bob") for tenant in TENANTS]
    managers = {tenant: Account(gateway, provider, tenant, "carol") for tenant in TENANTS}
    for user in users:
        await user.sign_in()
    tourists = itertools.cycle([(user, await user.client("modern")) for user in users])

    async def disturb():
        for turn in itertools.count():
            await asyncio.sleep(1)
            with contextlib.suppress(psutil.Error, IndexError):
                chance.choice(descendants_running(gateway, "scripted.py")).kill()
                outcomes["killed"] += 1
            gateway.write_policy("own", {"tools": {"*": "allow", f"absent{turn}": "deny"}})

    async def keep_touring(calls):
        while not calls.done():
            user, client = next(tourists)
            outcomes["tours"] += 1
            await tour(user, client, managers[user.tenant], outcomes["tours"])
            await asyncio.wait([calls], timeout=SECONDS_BETWEEN_TOURS)

    async def run(count):
        ports = [service.port for service in services[1:]]
        callers = [(Caller(user, chance, ports), era) for user in users for era in ("modern", "legacy") * 2]
        disturbing = asyncio.create_task(disturb())
        calls = asyncio.gather(*(caller.work(era, count // len(callers)) for caller, era in callers))
        try:
            await asyncio.gather(calls, keep_touring(calls))
        finally:
            disturbing.cancel()
        for caller, _ in callers:
            outcomes.update(caller.outcomes)
        await gateway.reaches("mcp_gateway_instances", 0)

    async def settled():
        now = await resources_apart_from_workers(gateway)
        return all(value <= idle[name] for name, value in now.items())

    process = psutil.Process(gateway.process.pid)
    await run(CALLS // 10)
    await asyncio.sleep(2)
    idle, memory = await resources_apart_from_workers(gateway), process.memory_info().rss
    await run(CALLS)
    await eventually(settled, 30)
    grown = (process.memory_info().rss - memory) / 2**20
    print(dict(outcomes), idle, await resources_apart_from_workers(gateway))
    print(f"Memory grew by {grown:.1f} MiB, from {memory / 2**20:.0f}.")
    assert grown < 10
    assert outcomes["killed"] > 0
    assert outcomes["failed"] < outcomes["sent"] / 10
    assert await gateway.metric("mcp_gateway_reloads_total", result="ok") > 0
    assert await gateway.metric("mcp_gateway_worker_jobs_total", result="done") > 0
    assert await gateway.stop() == 0
    with open(gateway.folder / "audit.jsonl") as audit:
        lines_of_requests = sum('"method":"admin/reload"' not in line for line in audit)
    senders = [*gateway.clients, *users, *managers.values()]
    assert lines_of_requests == sum(sender.requests for sender in senders)
