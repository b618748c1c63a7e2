"""Holds back what a backend sends until the mark that it causes is stored."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.base.principal import Principal
from gateway.base.tasks import spawn
from gateway.catalog.routing import Target
from gateway.pipeline.flows.tracker import FlowTracker
from gateway.protocol import questions
from gateway.protocol.errors import Failure, Refusal, RpcError
from gateway.protocol.messages import Json
from gateway.workers.unparsed import size_of

MAX_HELD_SIZE = 2**20
"""Once this many bytes of one call's notifications wait for their mark, further ones are dropped."""


class MarkedDelivery:
    """Stands between one call or subscription and its client. Notifications keep their order."""

    def __init__(
        self,
        tracker: FlowTracker,
        caller: Principal,
        target: Target,
        deliver: Callable[[Json], bool],
        began: float | None = None,
    ) -> None:
        """`began` is when the call was sent. A subscription has none: staying open keeps no mark alive."""
        self._target = target
        self._tracker = tracker
        self._caller = caller
        self._deliver = deliver
        self._began = began
        self._held: list[Json] = []
        self._held_size = 0
        self._releasing: asyncio.Task[None] | None = None
        self._has_answer = False

    def notify(self, message: Json) -> bool:
        """Returns False if the client will not be sent the notification."""
        if message["method"] in (questions.UNANSWERABLE, questions.WITHDRAWN):
            return self._deliver(message)  # These are the gateway's own.
        if self._releasing is None and self._tracker.is_marked_by(self._caller, self._target):
            return self._deliver(message)
        # A parked call keeps what is refused here, and offers it again in its next round.
        if self._has_answer or self._held_size > MAX_HELD_SIZE:
            return False
        self._held.append(message)
        self._held_size += size_of(message)
        if self._releasing is None:
            self._releasing = spawn(self._release())
        return True

    async def _release(self) -> None:
        try:
            while self._held:
                # Those that come during the wait get a turn of their own: the marks may have been cleared.
                held, self._held, self._held_size = self._held, [], 0
                await self._tracker.mark(self._caller, self._target, self._began)
                for message in held:
                    self._deliver(message)
        finally:
            self._releasing = None

    async def answer(self, transmission: Awaitable[Json]) -> Json:
        """Returns the backend's result, or raises its error, once the caller is marked by it."""
        try:
            result = await transmission
        except (Failure, Refusal):  # These are the gateway's own, and hold no text of the backend's.
            await self._finish(is_from_backend=False)
            raise
        except RpcError:
            await self._finish(is_from_backend=True)
            raise
        except asyncio.CancelledError:
            # The backend may go on. An older one's questions and logs could then come with another call.
            spawn(self._tracker.mark(self._caller, self._target, self._began))
            raise
        await self._finish(is_from_backend=True)
        return result

    async def _finish(self, is_from_backend: bool) -> None:
        self._has_answer = True
        if self._releasing:
            await asyncio.shield(self._releasing)
        await self._tracker.mark(self._caller, self._target if is_from_backend else None, self._began)
