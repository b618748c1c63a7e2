"""Sends a call to the replica that runs its instance, and runs the calls that others send here.

Later rounds of a call, subscriptions and the reading of lists are forwarded in the same way.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import asdict
from prometheus_client import Counter

from gateway.backends.call import Call
from gateway.backends.replicas.parts import PartTransfers
from gateway.backends.transports.interface import NotSent, backend_lost
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.base.tasks import spawn
from gateway.cluster.messages import (
    CallContent,
    ContactLost,
    ErrorContent,
    ErrorKind,
    ForwardedCall,
    ForwardedCancellation,
    ForwardedError,
    ForwardedNotification,
    ForwardedResult,
    ForwardMessage,
)
from gateway.cluster.store import MAX_UNSENT, SharedStore, StoreDown
from gateway.config.settings import Limits
from gateway.protocol.errors import Failure, Refusal, RpcError
from gateway.protocol.messages import LISTEN, Json, without
from gateway.workers.in_order import InOrder
from gateway.workers.jobs import LARGE
from gateway.workers.unparsed import unparsed_in, whole_error

MAX_PARKED = 10_000
MAX_TICKET_LENGTH = 64

# A message is dropped if this many bytes are waiting for Redis. Those that end a call are dropped last.
_BACKLOG_FOR_PROGRESS = MAX_UNSENT // 8
_BACKLOG_FOR_CALLS = MAX_UNSENT // 2
_BACKLOG_FOR_RESULTS = MAX_UNSENT
_BACKLOG_FOR_ERRORS = 2 * MAX_UNSENT

_FORWARDED = Counter("mcp_gateway_forwarded_total", "Calls sent to the replica that owns their instance")


class _Waiting(NamedTuple):
    """A call that this replica has forwarded."""

    replica: str
    call: Call
    reply: asyncio.Future[ForwardedResult | ForwardedError]


class Forwarder:
    """Sends and receives forwarded calls. `serve` runs a call that has arrived, given its backend's name."""

    def __init__(
        self,
        store: SharedStore,
        serve: Callable[[str, Call], Awaitable[Json]],
        limits_for: Callable[[Principal], Limits],
    ) -> None:
        self._store = store
        self._serve = serve
        self._limits_for = limits_for
        self._numbers = itertools.count()
        self._parts = PartTransfers(store)
        self._waiting: dict[int, _Waiting] = {}
        self._parked: Cache[str, Callable[[Json], bool]] = Cache(MAX_PARKED)
        """Where the notifications of each parked call go, by its ticket. Its client is still listening."""
        self.serving: dict[tuple[str, int], asyncio.Task[None]] = {}
        """The calls that other replicas have sent here, by sender and number."""
        self._timed_out: set[tuple[str, int]] = set()
        """The keys in `serving` whose sender has reported a timeout."""
        store.events.subscribe(ForwardedCall, self._on_call)
        store.events.subscribe(ForwardedCancellation, self._on_cancellation)
        store.events.subscribe(ForwardedNotification, self._on_notification)
        store.events.subscribe(ForwardedResult, self._on_reply)
        store.events.subscribe(ForwardedError, self._on_reply)
        store.events.subscribe(ContactLost, self._on_contact_lost)

    async def forward(self, replica: str, backend: str, call: Call) -> Json:
        sender, number = self._store.replica, next(self._numbers)
        content = {name: getattr(call, name) for name in CallContent.__struct_fields__}
        arguments, transfer = call.params.get("arguments"), None
        if type(arguments) is Raw and len(arguments) > LARGE and self._parts.are_read_by(replica):
            content["params"] = without(call.params, "arguments")
            transfer = await self._parts.send(call.caller, memoryview(arguments), replica)
        message = ForwardedCall(
            sender=sender,
            number=number,
            reads_parts=True,
            transfer=transfer,
            backend=backend,
            instance_key=call.instance_key,
            caller=call.caller.for_another_replica(),
            call=CallContent(**content),
            detectors=call.detectors,
        )
        if not self._send(message, replica, _BACKLOG_FOR_CALLS):
            raise StoreDown
        _FORWARDED.inc()
        self._parked.discard(str(call.params.get("requestState")))
        waiting = self._waiting[number] = _Waiting(replica, call, asyncio.Future())
        try:
            reply = await waiting.reply
        except (asyncio.CancelledError, Failure):
            # Even if contact was lost, the call may yet arrive there, and should then not run on.
            cancellation = ForwardedCancellation(sender=sender, number=number, timed_out=call.has_timed_out())
            self._store.send(cancellation, replica, _BACKLOG_FOR_ERRORS)
            raise
        finally:
            del self._waiting[number]
        if isinstance(reply, ForwardedError):
            error = _error_in(reply)
            error.data = self._parts.attached(reply, error.data)
            raise error
        result: Json = self._parts.attached(reply, reply.result)
        return result

    def _send(self, message: ForwardMessage, replica: str, max_backlog: int) -> bool:
        """For a message whose text may have gone ahead in parts. Returns False if it is dropped."""
        is_sent = self._store.send(message, replica, max_backlog)
        if not is_sent and message.transfer is not None:
            self._parts.abandon(message.transfer, replica)
        return is_sent

    def _on_notification(self, message: ForwardedNotification) -> None:
        notification = message.notification
        if message.transfer is not None:
            try:
                notification = notification | {
                    "params": self._parts.attached(message, notification["params"])
                }
            except Failure:
                return
        if message.ticket:
            if notify := self._parked.get(message.ticket):
                notify(notification)
        elif waiting := self._waiting.get(message.number):
            waiting.call.notify(notification)

    def _on_reply(self, message: ForwardedResult | ForwardedError) -> None:
        self._parts.note_sender(message)
        waiting = self._waiting.get(message.number)
        if waiting is None or waiting.reply.done():
            self._parts.discard(message)
            return
        waiting.reply.set_result(message)
        if isinstance(message, ForwardedResult) and (ticket := _ticket(waiting.call, message.result)):
            self._parked.put(ticket, waiting.call.notify, waiting.call.limits.input_timeout)

    def _on_call(self, message: ForwardedCall) -> None:
        self._parts.note_sender(message)
        key = (message.sender, message.number)
        self.serving[key] = spawn(self._run(message))
        self.serving[key].add_done_callback(lambda _: self._forget_served(message))

    def _forget_served(self, message: ForwardedCall) -> None:
        key = (message.sender, message.number)
        self._parts.discard(message)  # A call that is cancelled before it starts has not taken its parts.
        del self.serving[key]
        self._timed_out.discard(key)

    def _on_cancellation(self, message: ForwardedCancellation) -> None:
        key = (message.sender, message.number)
        if task := self.serving.get(key):
            if message.timed_out:
                self._timed_out.add(key)
            task.cancel()

    async def _run(self, message: ForwardedCall) -> None:
        sender, number = self._store.replica, message.number
        ticket: str | None = ""  # Empty while the call runs, and None once it has ended without parking.
        backlog = _BACKLOG_FOR_CALLS if message.call.method == LISTEN else _BACKLOG_FOR_PROGRESS

        def send_notification(notification: Json, transfer: int | None = None) -> bool:
            if ticket is None:
                return False
            sent = ForwardedNotification(
                sender=sender, number=number, transfer=transfer, notification=notification, ticket=ticket
            )
            return self._send(sent, message.sender, backlog)

        async def send_with_parts(notification: Json) -> None:
            params, transfer = await self._parts.detached(message, notification["params"])
            send_notification(notification | {"params": params}, transfer)

        notifications = InOrder(message.caller, dict, send_notification, send_with_parts)

        def notify(notification: Json) -> bool:
            is_large = unparsed_in(notification["params"]) is not None
            return ticket is not None and notifications.notify(notification, must_wait=is_large)

        try:
            call = Call(
                message.instance_key,
                message.caller,
                limits=self._limits_for(message.caller),
                notify=notify,
                detectors=message.detectors,
                has_timed_out=lambda: (message.sender, number) in self._timed_out,
                **asdict(message.call),
            )
            if message.transfer is not None:
                call.params["arguments"] = Raw(self._parts.take(message))
            try:
                result = await self._serve(message.backend, call)
            except RpcError as error:
                await notifications.flush()
                await self._send_backends_error(message, error)
                return
            await notifications.flush()
            result, transfer = await self._parts.detached(message, result)
            ticket = _ticket(call, result)
            reply = ForwardedResult(
                sender=sender, number=number, reads_parts=True, transfer=transfer, result=result
            )
            if not self._send(reply, message.sender, _BACKLOG_FOR_RESULTS):
                raise backend_lost("too much is waiting for Redis")
        except RpcError as error:
            self._send_error(message, error)
        except BaseException:
            self._send_error(message, backend_lost("the replica that owns the instance gave the call up"))
            raise

    async def _send_backends_error(self, call: ForwardedCall, error: RpcError) -> None:
        transfer = None
        if not call.reads_parts:
            error = whole_error(error)
        elif unparsed_in(error.data):
            error.data, transfer = await self._parts.detached(call, error.data)
        self._send_error(call, error, transfer)

    def _send_error(self, call: ForwardedCall, error: RpcError, transfer: int | None = None) -> None:
        content = ErrorContent(
            code=error.code,
            message=error.message,
            data=error.data,
            reason=error.reason,
            detail=error.detail,
            status=error.status,
            headers=error.headers if isinstance(error, Refusal) else {},
            backend_status=error.backend_status,
        )
        reply = ForwardedError(
            sender=self._store.replica,
            number=call.number,
            transfer=transfer,
            kind=_kind_of(error),
            error=content,
        )
        self._send(reply, call.sender, _BACKLOG_FOR_ERRORS)

    def _on_contact_lost(self, event: ContactLost) -> None:
        with_everyone = event.replica == self._store.replica
        for replica, _, reply in self._waiting.values():
            if (with_everyone or replica == event.replica) and not reply.done():
                reply.set_exception(backend_lost("the replica that owns the instance cannot be reached"))
        for (sender, _), task in self.serving.items():
            if with_everyone or sender == event.replica:
                task.cancel()


def _ticket(call: Call, result: Json) -> str | None:
    """Returns the ticket of a call that is parked while its client goes on listening in a session."""
    state = result.get("requestState")
    if call.session and isinstance(state, str) and len(state) <= MAX_TICKET_LENGTH:
        return state
    return None


def _kind_of(error: RpcError) -> ErrorKind:
    if isinstance(error, NotSent):
        return "NotSent"
    if isinstance(error, Failure):
        return "Failure"
    return "Refusal" if isinstance(error, Refusal) else "RpcError"


def _error_in(message: ForwardedError) -> RpcError:
    content = message.error
    if message.kind == "RpcError":
        return RpcError(content.code, content.message, content.data)
    if message.kind == "Refusal":
        return Refusal(
            content.reason,
            content.message,
            code=content.code,
            status=content.status,
            data=content.data,
            headers=content.headers,
            detail=content.detail,
        )
    failure = (NotSent if message.kind == "NotSent" else Failure)(
        content.reason, content.message, code=content.code, detail=content.detail
    )
    failure.backend_status = content.backend_status
    return failure
