import re
import subprocess

import msgspec

from gateway.config.reader import keys_of
from gateway.config.settings import Limits
from gateway.telemetry import reasons
from gateway.telemetry.record import Record
from gateway.telemetry.request_metrics import MAX_SERIES
from tests.support.gateway import ROOT

REQUESTS = "mcp_gateway_requests_total"


async def series(gateway):
    return [sample.labels for sample in await gateway.samples() if sample.name == REQUESTS]


async def test_calls_refusals_sizes_and_truncations_are_counted(start, backend):
    policy = {"tools": {"echo": "allow", "big": {"output_size": "1KiB"}, "sleep": "allow"}}
    gateway = await start({"b": await backend()}, {"b": policy})
    client = await gateway.client()
    await client.call("echo", {"text": "x" * 5000})
    await client.call("big", {"size": 5000})
    await client.call("sleep", {"seconds": 0.1})
    await client.call("crash")
    await client.call("echo", headers={"Authorization": None})
    await gateway.reaches(REQUESTS, 5)

    assert await gateway.metric(REQUESTS, backend="b", tool="echo", decision="allow", outcome="ok") == 1
    assert await gateway.metric(REQUESTS, tool="crash", decision="deny", outcome="policy") == 1
    assert await gateway.metric(REQUESTS, decision="deny", outcome="no_token") == 1
    assert await gateway.metric("mcp_gateway_truncations_total", backend="b") == 1
    assert await gateway.metric("mcp_gateway_instances", backend="b") == 1
    assert await gateway.metric("mcp_gateway_backend_seconds_count") == 3
    assert await gateway.metric("mcp_gateway_backend_seconds_sum") >= 0.09
    assert await gateway.metric("mcp_gateway_overhead_seconds_count") == 5
    for name in ("request", "response"):
        assert await gateway.metric(f"mcp_gateway_{name}_bytes_bucket", le="4096.0") == 4
    assert {labels["tenant"] for labels in await series(gateway)} == {""}
    page = (await gateway.get(gateway.admin + "/metrics"))[1]
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


async def test_invented_names_make_no_new_series(start, backend):
    gateway = await start({"b": await backend()})
    client, counts = await gateway.client(), []
    for number in range(3):
        await client.call(f"tool{number}")
        await client.rpc(f"method{number}")
        await client.rpc("prompts/get", {"name": f"prompt{number}"})
        await client.rpc("resources/read", {"uri": f"test://item/{number}"})
        await gateway.get(f"{gateway.url}/{number}")
        await gateway.reaches(REQUESTS, 5 * (number + 1))
        counts.append(len(await gateway.samples()))
    assert len(set(counts)) == 1


async def test_past_the_cap_tenants_are_counted_as_other(start):
    gateway = await start({}, metrics={"by_tenant": True})
    client = await gateway.client()
    for number in (*range(MAX_SERIES + 50), 0):
        client.token = gateway.token(tenant=f"tenant{number}")
        await client.rpc("server/discover")
    await gateway.reaches(REQUESTS, MAX_SERIES + 51)
    assert len(await series(gateway)) == MAX_SERIES + 1
    assert await gateway.metric(REQUESTS, tenant="other") == 50
    assert await gateway.metric(REQUESTS, tenant="tenant0") == 2


def test_the_manual_names_every_metric_and_audit_field():
    manual = "".join((ROOT / "docs" / name).read_text() for name in ("operations.md", "audit.md"))
    source = "".join(file.read_text() for file in (ROOT / "gateway").rglob("*.py"))
    metrics = {name.removesuffix("_total") for name in re.findall(r'"mcp_gateway_(\w+)"', source)}
    listed = re.findall(r"^\| `(\w+)` \| (?:counter|gauge|histogram) ", manual, re.MULTILINE)
    assert {name.removesuffix("_total") for name in listed} == metrics
    assert [field.name for field in msgspec.structs.fields(Record) if f"`{field.name}`" not in manual] == []


def test_the_manual_names_every_outcome():
    manual = (ROOT / "docs" / "audit.md").read_text()
    # The page covers a limit's key and OAuth's errors with an example. The last is written only by 0.1.0.
    covered = {*keys_of(Limits), "invalid_client", "large_request_share"}
    assert [outcome for outcome in reasons._WORDS.keys() - covered if f"`{outcome}`" not in manual] == []
