"""The queue of heavy jobs, and the worker processes that take them."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

from prometheus_client import Counter

from gateway.base.tasks import spawn
from gateway.protocol.budget import OverBudget
from gateway.protocol.errors import Failure
from gateway.workers.loop_share import loop_share
from gateway.workers.process import Outcome, WorkerProcess
from gateway.workers.turns import Caller, Turns

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MAX_WORKERS = 4
IDLE_SECONDS = 120
"""A worker that has had no job for this long is stopped, which returns its memory."""
JOB_SECONDS = 60
"""The checks have shorter limits of their own. This one is for a worker that has stopped altogether."""

log = logging.getLogger(__name__)
JOBS = Counter(
    "mcp_gateway_worker_jobs_total", "Large messages that were given to worker processes", ["result"]
)


class WorkerPool:
    """Starts workers as they are needed, and replaces any that fails."""

    def __init__(self) -> None:
        self._turns = Turns(min(max(os.cpu_count() or 1, 2), MAX_WORKERS))
        self._idle: dict[WorkerProcess, asyncio.TimerHandle] = {}
        self._jobs: set[asyncio.Task[Any]] = set()

    async def run_if_slow(
        self, caller: Caller, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """As `run`, but the function is first tried on the event loop, within `loop_share`."""
        try:
            return loop_share.run(caller, function, arguments)
        except OverBudget:
            pass  # The wait comes after this block, so that the attempt's data is freed.
        return await self.run(caller, function, *arguments)

    async def run(self, caller: Caller, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Returns `function(*arguments)`, or raises what it raises.

        The function must have no effect but its result. It, its arguments and its result are pickled, so what
        is large in them must be text: `Unparsed` if it has not been checked, and else `Raw` or `LargeJson`.
        """
        await self._turns.take(caller.tenant, caller.user)
        # A job that has begun goes on if its call is cancelled, as the worker could not be reused otherwise.
        job = asyncio.create_task(self._run_on_worker(function, arguments))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        job.add_done_callback(lambda _: self._turns.give_back(caller.tenant, caller.user))
        outcome = await asyncio.shield(job)
        if outcome.error:
            try:
                raise outcome.error
            finally:
                del job, outcome  # Otherwise the error and this frame would keep each other in memory.
        value: T = outcome.value
        return value

    async def _run_on_worker(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Outcome:
        worker = None
        try:
            async with asyncio.timeout(JOB_SECONDS):
                worker = self._take_idle_worker() or WorkerProcess()
                outcome = await worker.run(function, arguments)
        except BaseException as error:
            if worker:
                await worker.stop()
            if not isinstance(error, OSError):  # A timeout is an OSError too.
                raise
            JOBS.labels("lost").inc()
            log.error("a worker process failed, and will be replaced: %r", error)
            message = "The gateway could not process a message of this size. Try again, or with less data."
            return Outcome(error=Failure("internal", message, detail="a worker process failed"))
        JOBS.labels("done").inc()
        self._idle[worker] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, worker)
        return outcome

    def _take_idle_worker(self) -> WorkerProcess | None:
        """Takes the one that worked last, so that the others can be retired."""
        while self._idle:
            worker, retirement = self._idle.popitem()
            retirement.cancel()
            if not worker.has_exited:
                return worker
            spawn(worker.stop())
        return None

    def _retire(self, worker: WorkerProcess) -> None:
        del self._idle[worker]
        spawn(worker.stop())

    async def close(self) -> None:
        for job in list(self._jobs):
            job.cancel()
            with suppress(asyncio.CancelledError):
                await job
        while worker := self._take_idle_worker():
            await worker.stop()


workers = WorkerPool()
"""The pool of this process, as the threads of `asyncio.to_thread` are. It starts nothing until it is used."""
