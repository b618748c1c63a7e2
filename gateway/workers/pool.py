"""The queue of heavy jobs, and the worker processes that take them."""

import asyncio
import logging
import os
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from prometheus_client import Counter as CounterMetric

from gateway.base.principal import Principal
from gateway.base.tasks import spawn
from gateway.protocol.budget import OverBudget, budget
from gateway.protocol.errors import Failure
from gateway.workers.jobs import LARGE, Payload
from gateway.workers.process import WorkerProcess

P = ParamSpec("P")
T = TypeVar("T")

MAX_WORKERS = 4
IDLE_SECONDS = 120
"""A worker that has had no job for this long is stopped, which returns its memory."""
JOB_SECONDS = 60
"""The checks have shorter limits of their own. This one is for a worker that has stopped altogether."""

log = logging.getLogger(__name__)
JOBS = CounterMetric(
    "mcp_gateway_worker_jobs_total", "Large messages that were given to worker processes", ["result"]
)


class Turns:
    """Lets a few jobs run at once. Tenants take turns, and so do the users within each tenant.

    One user never gets all the places, so another's job rarely has to wait at all.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._running: Counter[tuple[str, str]] = Counter()
        self._waiting: dict[str, dict[str, deque[asyncio.Future[None]]]] = {}
        """By tenant and then by user. Whoever was served longest ago comes first."""

    async def take(self, tenant: str, user: str) -> None:
        turn: asyncio.Future[None] = asyncio.Future()
        self._waiting.setdefault(tenant, {}).setdefault(user, deque()).append(turn)
        self._start_next()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The turn came at the same moment.
                self.give_back(tenant, user)
            raise

    def give_back(self, tenant: str, user: str) -> None:
        self._running -= Counter([(tenant, user)])
        self._start_next()

    def _start_next(self) -> None:
        while self._running.total() < self._places and (chosen := self._next_in_line()):
            tenant, user = chosen
            users = self._waiting.pop(tenant)
            queue = users.pop(user)
            turn = queue.popleft()
            if queue:
                users[user] = queue
            if users:
                self._waiting[tenant] = users
            if not turn.cancelled():
                self._running[chosen] += 1
                turn.set_result(None)

    def _next_in_line(self) -> tuple[str, str] | None:
        """A tenant with no job running goes before the others."""
        busy_tenants = {tenant for tenant, _ in self._running}
        for tenant in sorted(self._waiting, key=busy_tenants.__contains__):
            for user in self._waiting[tenant]:
                if self._running[tenant, user] < self._places - 1:
                    return tenant, user
        return None


class WorkerPool:
    """Starts workers as they are needed, and replaces any that fails."""

    def __init__(self) -> None:
        self._turns = Turns(min(max(os.cpu_count() or 1, 2), MAX_WORKERS))
        self._idle: dict[WorkerProcess, asyncio.TimerHandle] = {}
        self._jobs: set[asyncio.Task[Any]] = set()

    async def run(
        self,
        caller: Principal,
        function: Callable[Concatenate[Payload, P], tuple[T, Payload]],
        payload: Payload,
        *arguments: P.args,
        **_: P.kwargs,
    ) -> tuple[T, bytearray]:
        """Returns `function(payload, *arguments)`, or raises what it raises.

        The function must be defined at the top of a module, and must have no effect but its result.
        """
        await self._turns.take(caller.tenant, caller.user)
        # A job that has begun goes on if its call is cancelled, as the worker could not be reused otherwise.
        job = asyncio.create_task(self._run_on_worker(function, payload, arguments))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        job.add_done_callback(lambda _: self._turns.give_back(caller.tenant, caller.user))
        value, output = await asyncio.shield(job)
        if isinstance(value, Exception):
            raise value
        return value, output

    async def run_if_slow(
        self,
        caller: Principal,
        function: Callable[Concatenate[Payload, P], tuple[T, Payload]],
        payload: Payload,
        *arguments: P.args,
        **options: P.kwargs,
    ) -> tuple[T, Payload]:
        """As `run`, but a small payload is tried on the event loop first."""
        if len(payload) <= LARGE:
            with suppress(OverBudget), budget:
                return function(payload, *arguments, **options)
        return await self.run(caller, function, payload, *arguments, **options)

    async def _run_on_worker(
        self, function: Callable[..., Any], payload: Payload, arguments: tuple[Any, ...]
    ) -> tuple[Any, bytearray]:
        worker = None
        try:
            async with asyncio.timeout(JOB_SECONDS):
                worker = self._take_idle_worker() or await WorkerProcess.start()
                outcome = await worker.run(function, payload, arguments)
        except BaseException as error:
            if worker:
                await worker.stop()
            if not isinstance(error, OSError):  # A timeout is an OSError too.
                raise
            JOBS.labels("lost").inc()
            log.error("a worker process failed, and will be replaced: %r", error)
            message = "The gateway could not process a message of this size. Try again, or with less data."
            return Failure("internal", message, detail="a worker process failed"), bytearray()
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
