"""One child process, or one session or standing with an HTTP backend."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from gateway.backends.adapter import Adapter
from gateway.backends.call import Owner
from gateway.backends.transport import backend_down
from gateway.base.tasks import spawn
from gateway.protocol.errors import Failure


class Instance:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.adapter: Adapter | None = None
        self.requests = 0
        """Those waiting for it to start count too."""
        self.last_used = time.monotonic()
        self.used = False
        """Whether it has been asked for anything but lists."""
        self._starting: asyncio.Task[Adapter | Failure]

    def start(self, starting: Coroutine[Any, Any, Adapter | Failure]) -> None:
        self._starting = spawn(starting)

    async def started(self) -> Adapter:
        await asyncio.wait([self._starting])
        if self._starting.cancelled():
            raise backend_down("the instance was stopped")
        outcome = self._starting.result()
        if isinstance(outcome, Failure):
            raise outcome.with_traceback(None)
        return outcome

    @property
    def busy(self) -> bool:
        return self.requests > 0 or self.adapter is None or self.adapter.has_work()

    async def stop(self) -> None:
        self._starting.cancel()
        await asyncio.wait([self._starting])
        if self.adapter:
            await self.adapter.peer.close()
