"""Clients' streams of list changes, resource updates and task updates."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gateway.backends.call import Call
from gateway.base.instance_key import InstanceKey
from gateway.base.tasks import spawn
from gateway.catalog.routing import Router, Target
from gateway.catalog.subscriptions import BackendSubscriptions, Subscriber, Topic
from gateway.catalog.view import Views
from gateway.cluster.events import EventBus, ListChanged
from gateway.pipeline.checks.asking import OutsideChecks
from gateway.pipeline.checks.results import check_result
from gateway.pipeline.flows.delivery import MarkedDelivery
from gateway.pipeline.flows.tracker import FlowTracker
from gateway.pipeline.output import Output
from gateway.pipeline.pages import PageStore
from gateway.pipeline.request import Request
from gateway.pipeline.task_ids import TaskIds
from gateway.protocol.errors import OVER_LIMIT, Failure, RpcError
from gateway.protocol.messages import LIST_KINDS, Json, ListKind, notification, object_at
from gateway.workers.unparsed import size_of

MAX_WATCHED = 1024
"""Resources and tasks, for one user on one replica."""
MAX_EARLY_SIZE = 2**19
"""Bytes of notifications kept for a stream that is not open yet."""
MAX_STREAM_SECONDS = 86400

_EVERYONE = InstanceKey()


class StreamHub:
    """Knows this replica's open streams, passes list changes to them, and holds the parts that they use."""

    def __init__(
        self,
        views: Views,
        router: Router,
        subscriptions: BackendSubscriptions,
        task_ids: TaskIds,
        pages: PageStore,
        checks: OutsideChecks,
        flows: FlowTracker,
        events: EventBus,
    ) -> None:
        self.views = views
        self.router = router
        self.subscriptions = subscriptions
        self.task_ids = task_ids
        self.pages = pages
        self.checks = checks
        self.flows = flows
        self.watched_by_user: Counter[str] = Counter()
        self._by_audience: dict[InstanceKey, set[ClientStream]] = {}
        events.subscribe(ListChanged, self._on_list_changed)

    def count(self) -> int:
        return len(self._by_audience.get(_EVERYONE, ()))

    def add(self, stream: "ClientStream") -> None:
        for audience in _audiences(stream.request):
            self._by_audience.setdefault(audience, set()).add(stream)

    def remove(self, stream: "ClientStream") -> None:
        for audience in _audiences(stream.request):
            self._by_audience[audience].discard(stream)
            if not self._by_audience[audience]:
                del self._by_audience[audience]

    def announce_reload(self) -> None:
        """A reload may have changed any list."""
        for stream in self._streams_of(_EVERYONE):
            stream.follow_lists()
            for kind in LIST_KINDS:
                stream.list_changed(kind)

    def end_streams(self) -> None:
        for stream in self._streams_of(_EVERYONE):
            stream.end()

    def end_streams_to(self, backend: str, tenant: str | None) -> None:
        """Ends the streams that would keep an instance of the backend running. Clients open new ones."""
        for stream in self._streams_of(InstanceKey(tenant or "")):
            if stream.is_subscribed_at(backend):
                stream.close()

    def _streams_of(self, audience: InstanceKey) -> list["ClientStream"]:
        return list(self._by_audience.get(audience, ()))

    def _on_list_changed(self, event: ListChanged) -> None:
        for stream in self._streams_of(event.audience):
            view = self.views.of(stream.request)
            if event.kind == "tools" and view.is_searched:
                continue  # Its three tools stay the same.
            catalog = view.catalog.by_backend.get(event.backend)
            has_account_tools = event.kind == "tools" and catalog and catalog.backend.accounts
            kinds = LIST_KINDS if has_account_tools else (event.kind,)
            if any(view.offers(event.backend, kind) for kind in kinds):
                stream.list_changed(event.kind)


def _audiences(request: Request) -> set[InstanceKey]:
    """A stream is told of changes for everyone, for its tenant, for its user and for its session."""
    tenant, user = request.caller.tenant, request.caller.user
    return {
        _EVERYONE,
        InstanceKey(tenant),
        InstanceKey(tenant, user),
        InstanceKey(tenant, user, request.session),
    }


class ClientStream:
    """One client's stream. Notifications that come before `serve` has opened it are sent right after.

    It is told of list changes while it is entered as a context manager.
    """

    def __init__(
        self, hub: StreamHub, request: Request, kinds: Iterable[ListKind], meta: Json | None = None
    ) -> None:
        """`kinds` are the lists that the client follows. `meta` is added to each notification's `_meta`."""
        self.request = request
        self._hub = hub
        self._view = hub.views.of(request)
        self._kinds = tuple(kinds)
        self._meta = meta
        self._early: dict[tuple[str, object], Json] | None = {}
        """The latest notification on each subject. It is None once the stream is open."""
        self._early_size = 0
        self._ended: asyncio.Future[None] = asyncio.Future()
        self._followed_backends: dict[str, Subscriber] = {}
        self._watched: dict[str, Subscriber] = {}
        """By the client's own URI or task id."""
        self._deliveries: dict[tuple[str, bool, bool], MarkedDelivery] = {}
        """By backend, and by the two marks that an update can leave."""

    def __enter__(self) -> "ClientStream":
        self._hub.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._hub.remove(self)
        self.close()

    def close(self) -> None:
        self.end()
        for name in list(self._watched):
            self.unwatch(name)
        while self._followed_backends:
            self._hub.subscriptions.leave(self._followed_backends.popitem()[1])

    def is_subscribed_at(self, backend: str) -> bool:
        watched = (subscriber.topic.backend for subscriber in self._watched.values())
        return backend in self._followed_backends or backend in watched

    def end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    async def serve(self, send_first: Callable[[], None]) -> None:
        """Returns when the token expires, the reader falls behind, or `end` is called."""
        began = time.monotonic()
        lifetime = min(self.request.caller.expires - time.time(), MAX_STREAM_SECONDS)
        expiry = asyncio.get_running_loop().call_later(lifetime, self.end)
        try:
            if attempts := self.follow_lists():
                await asyncio.wait(attempts, timeout=self._view.config.settings.server.list_timeout)
            early, self._early = self._early or {}, None
            send_first()
            for message in early.values():
                self.send(message)
            await self._ended
        finally:
            expiry.cancel()
            self.request.audit.waited_ms += (time.monotonic() - began) * 1000

    def send(self, message: Json) -> None:
        params = message["params"]
        if self._early is not None:
            subject = (message["method"], params.get("uri") or params.get("taskId"))
            replaced_size = size_of(self._early[subject]) if subject in self._early else 0
            if (size := self._early_size + size_of(message) - replaced_size) <= MAX_EARLY_SIZE:
                self._early[subject], self._early_size = message, size
            return
        if self._meta:
            message = message | {"params": params | {"_meta": object_at(params, "_meta") | self._meta}}
        # A reader that has missed a change must find out: its stream ends, and it lists again.
        if not self._ended.done() and not self.request.channel.notify(message):
            self.end()

    def list_changed(self, kind: ListKind) -> None:
        if kind in self._kinds:
            self.send(notification(f"notifications/{kind}/list_changed", {}))

    def follow_lists(self) -> list[asyncio.Future[RpcError | None]]:
        """Keeps a connection open to each HTTP backend, whose lists can change while nobody calls it.

        Returns the attempts that are still under way. The changes themselves come as `ListChanged` events.
        """
        attempts = []
        for catalog in self._view.backends_offering(*self._kinds):
            if catalog.backend.settings.url and catalog.name not in self._followed_backends:
                subscriber = self._followed_backends[catalog.name] = self._subscriber(Topic(catalog.name))
                attempts.append(self._hub.subscriptions.join(subscriber))
        return [attempt for attempt in attempts if not attempt.done()]

    async def watch_resource(self, uri: object, asking: Request | None = None, persist: bool = False) -> None:
        """`asking` is the request that wants it, if that is not the stream's own."""
        target = await self._hub.router.allowed_uri(asking or self.request, uri)
        if not persist:  # Otherwise the URI was chosen, and judged, earlier.
            await self._hub.flows.refuse_if_covered(self.request.caller, target)

        def deliver(message: Json, call: Call) -> None:
            updated = message["params"].get("uri")
            if message["method"] != "notifications/resources/updated" or not isinstance(updated, str):
                return
            # The policy may have changed, and the update may name a part of the resource, so decide again.
            _, decisions = self._view.decide_resource(updated)
            decision = decisions.get(target.backend.name)
            if decision and decision.allowed:
                source = replace(target, decision=decision)
                output = Output(self.request, source, call, self._hub.pages)
                output.is_checked = bool(self._hub.checks.of_results(source))
                if bounded := output.resource_update(message):
                    self._send_once_marked(bounded, source)

        topic = Topic(target.backend.name, "resourceSubscriptions", target.name)
        await self._watch(str(uri), self._subscriber(topic, deliver), persist)

    def _send_once_marked(self, message: Json, source: Target) -> None:
        if not self._hub.flows.is_on:
            self.send(message)
            return

        def deliver(message: Json) -> bool:
            self.send(message)
            return True

        key = (source.backend.name, source.decision.labels.untrusted, source.decision.labels.private)
        if key not in self._deliveries:
            self._deliveries[key] = MarkedDelivery(self._hub.flows, self.request.caller, source, deliver)
        if not self._deliveries[key].notify(message):
            self.end()  # As in `send`, a reader that has missed a change must find out.

    async def watch_task(self, sealed_id: str) -> None:
        target, own_id = await self._hub.task_ids.open(self.request, sealed_id)
        # The update that is being sent, and the next. Each is a whole status, so only the newest waits.
        updates: list[tuple[Json, Call]] = []

        def deliver(message: Json, call: Call) -> None:
            if message["method"] == "notifications/tasks" and message["params"].get("taskId") == own_id:
                if not updates:
                    spawn(send_updates())
                updates[1:] = [(message["params"], call)]

        async def send_updates() -> None:
            while updates:
                task, call = updates[0]
                with suppress(RpcError):
                    still_allowed, _ = await self._hub.task_ids.open(self.request, sealed_id)
                    output = Output(self.request, still_allowed, call, self._hub.pages)
                    await check_result(self._hub.checks, self.request, still_allowed, output, task)
                    status = await output.task_status(task, sealed_id)
                    if self._hub.flows.is_on:
                        await self._hub.flows.mark(self.request.caller, still_allowed)
                    self.send(notification("notifications/tasks", status))
                del updates[0]

        await self._watch(sealed_id, self._subscriber(Topic(target.backend.name, "taskIds", own_id), deliver))

    def _subscriber(self, topic: Topic, deliver: Callable[[Json, Call], None] | None = None) -> Subscriber:
        return Subscriber(
            self.request, topic, object_at(self.request.channel.capabilities, "extensions"), deliver
        )

    async def _watch(self, name: str, subscriber: Subscriber, persist: bool = False) -> None:
        """Waits for the backend to acknowledge. A refusal raises, unless `persist` keeps it trying."""
        user = self.request.caller.key
        if name in self._watched or self._ended.done():
            return
        if self._hub.watched_by_user[user] >= MAX_WATCHED:
            raise Failure(
                "subscriptions",
                f"A user may have {MAX_WATCHED} subscriptions. End some first.",
                code=OVER_LIMIT,
            )
        self._hub.watched_by_user[user] += 1
        self._watched[name] = subscriber
        attempt = self._hub.subscriptions.join(subscriber)
        either: list[asyncio.Future[Any]] = [attempt, self._ended]
        await asyncio.wait(either, timeout=self.request.limits.timeout, return_when=asyncio.FIRST_COMPLETED)
        error = attempt.result() if attempt.done() else None
        if persist or self._ended.done() or (attempt.done() and error is None):
            return
        self.unwatch(name)
        if isinstance(error, Failure):
            raise error.as_failure()
        raise Failure("not_subscribed", "The backend did not accept the subscription.")

    def unwatch(self, name: str) -> None:
        if subscriber := self._watched.pop(name, None):
            self._hub.subscriptions.leave(subscriber)
            user = self.request.caller.key
            self._hub.watched_by_user[user] -= 1
            if not self._hub.watched_by_user[user]:
                del self._hub.watched_by_user[user]
