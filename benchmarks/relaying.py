"""Rows that put the gateway beside its peers."""

import itertools

from benchmarks.load import compare
from benchmarks.report import P99
from benchmarks.rig import stdio_backend
from benchmarks.run import Run

ERAS = ("modern", "legacy")


async def stdio(run: Run) -> None:
    for client_era, backend_era in itertools.product(ERAS, ERAS):
        with run.row(f"Small call, {client_era} client, {backend_era} stdio backend") as (rig, table):
            backend = stdio_backend(backend_era)
            bridges = {
                "gateway": await rig.gateway(backend),
                "mcp-proxy": await rig.mcp_proxy(backend, client_era, backend_era),
            }
            contenders = {name: await bridge.contender(client_era) for name, bridge in bridges.items()}
            await compare(table, contenders, run.seconds)
            table.ratio("mcp-proxy", "gateway", "at least", 3)
            table.ratio("gateway", "mcp-proxy", "under", 1, P99)


async def http(run: Run) -> None:
    for era in ERAS:
        with run.row(f"Small call, {era} client, {era} HTTP backend") as (rig, table):
            backend = await rig.http_backend(era)
            bridges = {
                "gateway": await rig.gateway(backend),
                "FastMCP": await rig.fastmcp({"bench": backend}, era),
                "nginx": await rig.nginx(backend),
            }
            await compare(
                table, {name: await each.contender(era) for name, each in bridges.items()}, run.seconds
            )
            table.ratio("FastMCP", "gateway", "at least", 10)
            table.ratio("gateway", "nginx", "at most", 5)
