"""What one user's heavy work does to the latency of another tenant."""

import asyncio
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks.backend import EMAIL, Json, encoded_document, tool_list
from benchmarks.client import Client, expect
from benchmarks.load import at_rest, connected, drive, percentiles, with_workers
from benchmarks.report import P99
from benchmarks.rig import ALL_CORES, ALLOW_ALL, Gateway, Rig, stdio_backend
from benchmarks.run import Run
from benchmarks.work import KIB, MIB, Work, large_argument, new_tag, small_call

QUIET_RATE = 200
SECONDS_PER_RUN_SECOND = 15
"""With the default `--seconds`, each flood lasts 30 s."""
NICEST = 19
"""The flood and its backend share the machine with the quiet client, and may delay it only through us."""
FILES = 20_000
TOOLS = 9600
SLOWEST, MEMORY = "slowest ms", "peak MiB"


class Flood(NamedTuple):
    """What the noisy user does, over and over, on so many connections. `work` takes the folder of files."""

    work: Callable[[Path], Work]
    connections: int = 1
    backend_options: tuple[str, ...] = ()
    is_forwarded: bool = False
    """Whether their child runs on another replica."""


def missing_paths(folder: Path) -> Work:
    paths = [f"{folder}/Kunde-{number}.txt" for number in range(500)]
    return lambda client: small_call(client, "noisy_echo", paths=paths)


def results(tool: str, size: int) -> Callable[[Path], Work]:
    async def work(client: Client) -> None:
        tag = new_tag()
        result = await client.call(tool, tag=tag, shape="text", size=size)
        expect(result["content"][0]["text"], tag)
        expect(len(result["content"][1]["text"]) > min(size, 16 * MIB) // 2, True)

    return lambda folder: work


def large_meta(folder: Path) -> Work:
    meta = {"example.com/rows": encoded_document("records", 2900 * KIB)}

    async def work(client: Client) -> None:
        tag = new_tag()
        result = await client.rpc(
            "tools/call", {"name": "noisy_echo", "arguments": {"tag": tag}, "_meta": meta}
        )
        expect(result["content"][0]["text"], tag)

    return work


def changing_list(folder: Path) -> Work:
    async def work(client: Client) -> None:
        tools = (await client.rpc("tools/list", {}))["tools"]
        expect(sum(tool["name"].startswith("noisy_") for tool in tools), len(tool_list(0)) + TOOLS)

    return work


def other_messages(folder: Path) -> Work:
    """A log line and then an error, and a question, each of records that are full of addresses."""
    meta = {"io.modelcontextprotocol/logLevel": "info"}

    async def work(client: Client) -> None:
        arguments = {"tag": new_tag(), "shape": "records", "size": 3 * MIB}
        params = {"name": "redacted_fetch", "arguments": arguments | {"as": "error"}, "_meta": meta}
        connection = await client.begin("tools/call", params)
        await connection.wait()
        log, failure = connection.messages()
        expect(log["params"]["data"].count("[redacted:email]") > 100, True)
        expect(failure["error"]["message"], arguments["tag"])
        asked = await client.call("redacted_fetch", **arguments, **{"as": "question"})
        records = asked["inputRequests"]["only"]["params"]["records"]
        expect(records[-1]["owner"]["email"] != EMAIL, True)

    return work


FLOODS = {
    "500 missing paths in a large folder": Flood(missing_paths),
    "3 MiB results, redacted": Flood(results("redacted_fetch", 3 * MIB)),
    "64 results of 3.5 MiB at once": Flood(results("noisy_fetch", 3584 * KIB), 64),
    "32 results of 25 MiB at once": Flood(results("noisy_fetch", 25 * MIB), 32),
    "2.9 MB of _meta": Flood(large_meta),
    "a child that prints in a loop": Flood(
        lambda _: lambda client: small_call(client, "noisy_echo", lines=10**6)
    ),
    "six uploads of 3.5 MiB at once": Flood(
        lambda _: large_argument("records", 3584 * KIB, "noisy_store"), 6
    ),
    "64 results of 28 KiB at once, redacted": Flood(results("redacted_fetch", 28 * KIB), 64),
    f"{TOOLS:,} tools that change with each list": Flood(
        changing_list, 2, ("--extra-tools", str(TOOLS), "--changing")
    ),
    "log lines, errors and questions of 3 MiB, redacted": Flood(other_messages),
    "8 MiB results from another replica": Flood(results("noisy_fetch", 8 * MIB), 4, is_forwarded=True),
}


def give_way() -> None:
    """A process that is merely nice still finishes its time slice when the quiet client wakes."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def flood(name: str, port: int, token: str, folder: Path, seconds: float) -> float:
    """Runs in a process of its own, and returns its calls a second. A refusal fails the row."""

    async def run() -> float:
        clients = [Client(port, "modern", token) for _ in range(FLOODS[name].connections)]
        began = asyncio.get_running_loop().time()
        async with connected(clients):
            calls = len(await drive(clients, FLOODS[name].work(folder), seconds))
        return calls / (asyncio.get_running_loop().time() - began)

    return uvloop.run(run())


async def neighbours(run: Run) -> None:
    seconds = run.seconds * SECONDS_PER_RUN_SECOND
    note = (
        f"The latency of a tenant that makes {QUIET_RATE} small calls a second, while one user of another"
        f" tenant floods a backend of their own for {seconds:g} s without a break. Each row has a new"
        " gateway, so the flood's first burst counts. Memory is that of the gateway and its workers."
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), give_way) as pool:
        for name in FLOODS:
            with run.row(f"A quiet tenant beside {name}", note) as (rig, table):
                folder = rig.new_folder()
                for number in range(FILES if FLOODS[name].work is missing_paths else 0):
                    (folder / f"{number}.txt").touch()
                gateway = await _gateway_for(FLOODS[name], rig, folder)
                quiet = await gateway.contender("modern", lambda client: small_call(client, "quiet_echo"))
                async with connected(quiet.clients):
                    # What the gateway reads at its start must not count as its latency when alone.
                    await quiet.clients[0].rpc("tools/list", {})
                    await at_rest([gateway.process])
                    await drive(quiet.clients, quiet.work, 1, QUIET_RATE)
                    alone = await drive(quiet.clients, quiet.work, seconds / 6, QUIET_RATE)
                    job = (name, gateway.port, gateway.token("bob", "noisy"), folder, seconds)
                    flooding = asyncio.get_running_loop().run_in_executor(pool, flood, *job)
                    beside: list[float] = []
                    while not flooding.done():
                        beside += await drive(quiet.clients, quiet.work, 0.5, QUIET_RATE)
                table.add("alone", percentiles(alone) | {SLOWEST: max(alone) * 1000})
                table.add("beside", percentiles(beside) | {SLOWEST: max(beside) * 1000})
                table.add("beside", {"flood's calls/s": await flooding, MEMORY: _peak_memory(gateway) / MIB})
                table.goal(P99, table.median("beside", P99), "under", max(20, 3 * table.median("alone", P99)))
                table.goal(SLOWEST, table.median("beside", SLOWEST), "at most", 50)
                table.goal(MEMORY, table.median("beside", MEMORY), "under", 500)


async def _gateway_for(noise: Flood, rig: Rig, folder: Path) -> Gateway:
    nice = ("--nice", str(NICEST))
    backends = {
        "quiet": stdio_backend("modern"),
        "noisy": stdio_backend("modern", *nice, *noise.backend_options),
        "redacted": stdio_backend("modern", *nice),
    }

    async def serve(settings: Json) -> Gateway:
        config = rig.configure(backends, **settings)
        paths = {"paths": {"items": {"under": str(folder)}, "optional": True}}
        rig.write_policy(config, "noisy", {"tools": ALLOW_ALL["tools"] | {"echo": {"arguments": paths}}})
        rig.write_policy(config, "redacted", {"tools": {"fetch": {"redact": ["email"]}}})
        return await rig.serve(config, ALL_CORES)

    if not noise.is_forwarded:
        return await serve({})
    redis_port, _ = await rig.redis()
    shared = rig.replica_settings(redis_port)
    owner = await serve(shared)
    owner.process.nice(NICEST)  # It stands for another machine.
    with closing(await owner.client("modern", owner.token("bob", "noisy"))) as client:
        await small_call(client, "noisy_echo")  # The child starts where it is first needed.
    return await serve(shared)


def _peak_memory(gateway: Gateway) -> int:
    """The sum of each process's own peak, which is no less than their peak together."""
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in with_workers([gateway.process]))
    return sum(int(status.partition("VmHWM:")[2].split()[0]) * KIB for status in statuses)
