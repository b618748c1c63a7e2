"""Times what one person does, while the other tenant makes its calls."""

import asyncio
import itertools
import statistics
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import Awaitable, Callable

from benchmarks.client import Failure
from benchmarks.load import ROUNDS, cpu_seconds
from benchmarks.report import P50, Table
from benchmarks.rig import HERE, Gateway

FIRST, SLOWEST, CPU_MS, WAIT = "first ms", "slowest ms", "CPU ms", "other tenant's longest wait ms"
NOTE = (
    "One at a time. The first is timed apart from the others. CPU is that of the gateway and its workers, and"
    " includes the other tenant's calls, of which there are about 200 a second."
)
LONGEST_WAIT = 50

Step = Callable[[], Awaitable[object]]


class Stopwatch:
    """Adds a line to the table for each step, and at its end the goal for the other tenant's wait."""

    def __init__(self, gateway: Gateway, table: Table, seconds: float) -> None:
        self._gateway, self._table, self._seconds = gateway, table, seconds

    async def __aenter__(self) -> "Stopwatch":
        self._neighbour = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "benchmarks.company.neighbour", stdin=PIPE, stdout=PIPE, cwd=HERE.parent
        )
        token = self._gateway.token("alice", "quiet")
        self._neighbour.stdin.write(f"{self._gateway.port} {token}\n".encode())
        await self._longest_wait()  # Its first call starts its backend.
        await asyncio.sleep(self._seconds)
        self._at_rest = await self._longest_wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._neighbour.stdin.close()
        await self._neighbour.wait()
        self._table.add("nothing", {WAIT: self._at_rest})
        longest = max(self._table.median(line, WAIT) for line in self._table.figures)
        self._table.goal(WAIT, longest, "at most", LONGEST_WAIT)

    async def _longest_wait(self) -> float:
        self._neighbour.stdin.write(b"\n")
        if answer := await self._neighbour.stdout.readline():
            return float(answer)
        raise Failure("a call of the other tenant has failed")

    async def time(self, line: str, step: Step, least: int = ROUNDS, most: int = 10**6) -> list[float]:
        """Takes the step once, and then again for a while. Returns the milliseconds of those later times."""
        await self._longest_wait()
        try:
            first, times = await milliseconds_of(step), []
            cpu, deadline = cpu_seconds([self._gateway.process]), time.perf_counter() + self._seconds
            for count in itertools.count():
                if count >= most or (count >= least and time.perf_counter() > deadline):
                    break
                times.append(await milliseconds_of(step))
        except (Failure, AssertionError) as failure:
            raise Failure(f"{line}: {failure!r:.600}") from None
        figures = {FIRST: first}
        if times:
            cpu = cpu_seconds([self._gateway.process]) - cpu
            figures |= {P50: statistics.median(times), SLOWEST: max(times), CPU_MS: cpu / len(times) * 1000}
        self._table.add(line, figures | {WAIT: await self._longest_wait()})
        return times


async def milliseconds_of(step: Step) -> float:
    began = time.perf_counter()
    await step()
    return (time.perf_counter() - began) * 1000
