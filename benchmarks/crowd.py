"""What tenants cost that only list their tools."""

from contextlib import closing

import psutil

from benchmarks.backend import ERAS, decode, encode, tool_list
from benchmarks.client import Client, expect
from benchmarks.load import cpu_seconds, together
from benchmarks.report import Table
from benchmarks.rig import Gateway, stdio_backend
from benchmarks.run import Run
from benchmarks.work import KIB, MIB, small_call

TENANTS = 1000
AT_ONCE = 20
EXTRA_TOOLS = 46
HTTP_BACKENDS, STDIO_BACKENDS = 200, 20
SOCKETS, CHILDREN, MEMORY = "sockets to backends", "children", "MiB"
MOST_FOR_A_BACKEND = {SOCKETS: 2, CHILDREN: 1}
"""A legacy backend may have a stream open beside the connection for its requests."""
MAX_KIB_A_TENANT = 32
"""A tenant's token, rate limits and session are remembered. A list of its own would take hundreds of KiB."""


async def crowd(run: Run) -> None:
    note = (
        f"{TENANTS:,} tenants list the tools, {AT_ONCE} at a time, each on a connection of its own, and every"
        " other one in a session. The first come as soon as the gateway is ready. Half of the backends speak"
        " each era. Every list must be whole."
    )
    options = ("--extra-tools", str(EXTRA_TOOLS))
    with run.row(f"{TENANTS:,} tenants, {HTTP_BACKENDS} HTTP backends", note) as (rig, table):
        entries = [await rig.http_backend(era, *options) for era in ERAS]
        backends = {f"b{number}": entries[number % 2] for number in range(HTTP_BACKENDS)}
        await _list_as_each_tenant(table, await rig.serve(rig.configure(backends)), list(backends))
    with run.row(f"{TENANTS:,} tenants, {STDIO_BACKENDS} stdio backends", note) as (rig, table):
        backends = {
            f"b{number}": stdio_backend(ERAS[number % 2], *options) for number in range(STDIO_BACKENDS)
        }
        await _list_as_each_tenant(table, await rig.serve(rig.configure(backends)), list(backends))


async def _list_as_each_tenant(table: Table, gateway: Gateway, backends: list[str]) -> None:
    names = sorted(f"{backend}_{tool['name']}" for backend in backends for tool in tool_list(EXTRA_TOOLS))
    tokens = [gateway.token("alice", f"tenant{number}") for number in range(TENANTS)]
    whole_lists: set[bytes] = set()

    async def list_tools(number: int) -> None:
        with closing(Client(gateway.port, ERAS[number % 2], tokens[number])) as client:
            await client.greet()
            connection = await client.begin("tools/list", {})
            await connection.wait()
        # Parsing each list would take longer than the gateway does, so only a text that is new is parsed.
        text = b"".join(connection.chunks).partition(b'"result":')[2].strip().removesuffix(b"}")
        if text not in whole_lists:
            tools = decode(text or encode({})).get("tools", [])
            expect(len(tools), len(names))
            expect(sorted(tool["name"] for tool in tools), names)
            whole_lists.add(text)

    async def admit(numbers: range, line: str) -> None:
        before = cpu_seconds([gateway.process])
        for first in numbers[::AT_ONCE]:
            await together(map(list_tools, range(first, first + AT_ONCE)))
        seconds = cpu_seconds([gateway.process]) - before
        table.add(line, _resources(gateway) | {"CPU ms a list": seconds / len(numbers) * 1000})

    first, some, everyone = (f"after {count:,}" for count in (AT_ONCE, 5 * AT_ONCE, TENANTS))
    await admit(range(AT_ONCE), first)
    await admit(range(AT_ONCE, 5 * AT_ONCE), some)
    await admit(range(5 * AT_ONCE, TENANTS), everyone)
    with closing(Client(gateway.port, "modern", tokens[-1])) as client:
        await small_call(client, f"{backends[0]}_echo")

    for column in (SOCKETS, CHILDREN):
        most = max(table.median(line, column) for line in table.figures)
        table.goal(f"{column}, for each backend", most / len(backends), "at most", MOST_FOR_A_BACKEND[column])
    growth = (table.median(everyone, MEMORY) - table.median(some, MEMORY)) * MIB / KIB
    table.goal("KiB for each further tenant", growth / (TENANTS - 5 * AT_ONCE), "at most", MAX_KIB_A_TENANT)


def _resources(gateway: Gateway) -> dict[str, float]:
    connections = gateway.process.net_connections("tcp")
    outgoing = [each for each in connections if each.raddr and each.laddr.port != gateway.port]
    children = [each for each in gateway.process.children(recursive=True) if _is_backend(each)]
    return {SOCKETS: len(outgoing), CHILDREN: len(children), MEMORY: gateway.memory / MIB}


def _is_backend(process: psutil.Process) -> bool:
    try:
        return process.cmdline()[1:2] == stdio_backend("modern")["args"][:1]
    except psutil.Error:  # It has just ended.
        return False
