"""What one tenant's excess does to another's latency."""

import asyncio
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import uvloop

from benchmarks.client import Client, OverLimit
from benchmarks.load import CONNECTIONS, connected, drive, percentiles
from benchmarks.report import P99
from benchmarks.rig import ROOMY, stdio_backend
from benchmarks.run import Run
from benchmarks.work import MAXIMAL, large_argument, small_call
from gateway.config.settings import Limits

QUIET_RATE = 500
ROUNDS = 20
"""Short and interleaved against the host's moods, and enough for a rare stall to show."""
LEAD_SECONDS = 0.2
"""The flood begins this long before the quiet tenant's round, and ends this long after."""
NICEST = 19
"""The flood and its backend share a core with the quiet client, and may delay it only through the gateway."""

_LIMIT = Limits().tenant_rate
_FLOODS = {"ten times its rate": "", "4 MiB text arguments": "text", "4 MiB records arguments": "records"}


def give_way() -> None:
    """A process that is merely nice still finishes its time slice when the quiet client wakes."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def flood(port: int, tokens: list[str], shape: str, seconds: float) -> dict[str, float]:
    """Runs in a process of its own. With no shape the calls are small; with no time they use up the burst."""
    work = large_argument(shape, MAXIMAL, "noisy_store") if shape else lambda c: small_call(c, "noisy_echo")
    refused = 0

    async def attempt(client: Client) -> None:
        nonlocal refused
        try:
            await work(client)
        except OverLimit:
            refused += 1

    async def run() -> dict[str, float]:
        clients = [Client(port, "modern", token) for token in tokens[: 4 if shape else None]]
        rate = None if shape else 10 * _LIMIT.count / _LIMIT.seconds
        for _ in range(0 if seconds else 40):
            if refused >= (1 if shape else 1000):
                break
            await drive(clients, attempt, 0.1)
        began = asyncio.get_running_loop().time()
        calls = len(await drive(clients, attempt, seconds, rate))
        elapsed = asyncio.get_running_loop().time() - began
        for client in clients:
            client.close()
        return {"flood's calls/s": calls / elapsed, "refused %": 100 * refused / calls}

    return uvloop.run(run())


async def neighbours(run: Run) -> None:
    note = (
        f"The latency of a tenant that makes {QUIET_RATE} small calls a second, while another, with"
        " default limits and a backend of its own, floods. Large arguments come on 4 connections."
        " Each flood has used up the burst that its limit allows before it is measured."
        " Percentiles are of all rounds' calls together, so that a rare stall counts."
    )
    context, loop = multiprocessing.get_context("spawn"), asyncio.get_running_loop()
    with (
        ProcessPoolExecutor(1, context, give_way) as pool,
        run.row("A noisy tenant", note) as (rig, table),
    ):
        backends = {
            "quiet": stdio_backend("modern"),
            "noisy": stdio_backend("modern", "--nice", str(NICEST)) | {"isolation": "tenant"},
        }
        gateway = await rig.serve(rig.configure(backends, limits={}, tenants={"acme": {"limits": ROOMY}}))
        quiet = await gateway.contender("modern", lambda client: small_call(client, "quiet_echo"))
        # A tenant for each flood, so that none is refused for another's excess.
        tokens = {
            shape: [gateway.token(f"user{number}", f"noisy-{shape}") for number in range(CONNECTIONS)]
            for shape in _FLOODS.values()
        }

        def flooding(shape: str, seconds: float) -> asyncio.Future[dict[str, float]]:
            return loop.run_in_executor(pool, flood, gateway.port, tokens[shape], shape, seconds)

        async def round_of_calls() -> list[float]:
            async with connected(quiet.clients):
                return await drive(quiet.clients, quiet.work, run.seconds / 2, QUIET_RATE)

        latencies: dict[str, list[float]] = {line: [] for line in ("alone", *_FLOODS)}
        await round_of_calls()
        for _ in range(ROUNDS):
            latencies["alone"] += await round_of_calls()
            for line, shape in _FLOODS.items():
                await flooding(shape, 0)
                running = flooding(shape, run.seconds / 2 + 2 * LEAD_SECONDS)
                await asyncio.sleep(LEAD_SECONDS)
                latencies[line] += await round_of_calls()
                table.add(line, await running)
        for line, values in latencies.items():
            table.add(line, percentiles(values) | {"slowest ms": max(values) * 1000})
        for line in _FLOODS:
            table.ratio(line, "alone", "at most", 2, P99)
