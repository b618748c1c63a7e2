"""Calls to a modern backend. They need little translation, as the gateway uses that era's form inside."""

import asyncio
from collections.abc import Awaitable, Set
from contextlib import suppress

from msgspec.structs import replace

from gateway.backends.adapter import Adapter, wants_log, with_strictest_redaction
from gateway.backends.call import ABANDON, Call
from gateway.backends.connection import PendingRequest, RpcConnection
from gateway.base.backoff import back_off
from gateway.base.cache import Cache
from gateway.base.tasks import supervise
from gateway.protocol import messages
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.identity import IDENTITY
from gateway.protocol.messages import (
    LIST_CHANGES,
    LISTEN,
    MODERN,
    Json,
    ListKind,
    notification,
    object_at,
    without,
)
from gateway.protocol.mirrors import NAME_FIELDS, to_header
from gateway.protocol.questions import ASKING_METHODS, DECLINED, relayed_capabilities, without_internal_keys

ACKNOWLEDGE_SECONDS = 2
TASK_SECONDS = 600
"""A task that is not polled for this long no longer keeps its instance from being stopped."""


def request_modern(connection: RpcConnection, call: Call) -> Awaitable[Json]:
    """Sends a call with the `_meta` fields and headers that the modern revision requires."""
    meta = {
        messages.VERSION: MODERN,
        messages.CAPABILITIES: call.capabilities,
        messages.CLIENT_INFO: IDENTITY,
    }
    if call.log_level:
        meta[messages.LOG_LEVEL] = call.log_level
    params = call.params
    headers = {}
    if connection.transport.has_call_streams:
        headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": call.method, **(call.param_headers or {})}
        if call.method in NAME_FIELDS:
            headers["Mcp-Name"] = to_header(params[NAME_FIELDS[call.method]])
    return connection.request(
        call, params | {"_meta": params["_meta"] | meta if "_meta" in params else meta}, headers
    )


class ModernAdapter(Adapter):
    """Runs calls on a modern backend, follows its list changes, and keeps track of its running tasks."""

    era = "modern"

    def __init__(self, connection: RpcConnection, server_info: Json, relay: Set[str]) -> None:
        super().__init__(connection, server_info)
        self._relay = relay
        connection.handler = self
        self._tasks: Cache[str, bool] = Cache(1024)

    async def begin(self, call: Call) -> None:
        kinds = [
            kind for kind in LIST_CHANGES.values() if object_at(self.capabilities, kind).get("listChanged")
        ]
        if kinds:
            acknowledged = asyncio.Event()
            supervise("list_changes", lambda: self._follow_lists(call, kinds, acknowledged))
            with suppress(TimeoutError):
                async with asyncio.timeout(ACKNOWLEDGE_SECONDS):
                    await acknowledged.wait()

    async def _follow_lists(self, start: Call, kinds: list[ListKind], acknowledged: asyncio.Event) -> None:
        failures = 0

        def notify(message: Json) -> bool:
            nonlocal failures
            if message["method"] in LIST_CHANGES:
                self.on_change(LIST_CHANGES[message["method"]])
            elif message["method"] == messages.ACKNOWLEDGED:
                if failures:  # A change may have been missed while there was no subscription.
                    for kind in kinds:
                        self.on_change(kind)
                failures = 0
                acknowledged.set()
            return True

        while not self.connection.failure:
            call = start.then(LISTEN, {"notifications": {f"{kind}ListChanged": True for kind in kinds}})
            call.credentials, call.notify = self.connection.transport.credentials, notify
            with suppress(RpcError):
                await request_modern(self.connection, call)
            acknowledged.set()
            failures += 1
            await asyncio.sleep(back_off(failures))

    async def call(self, call: Call) -> Json:
        if call.method == LISTEN and not call.params["notifications"]:
            return await self.hold_subscription(PendingRequest(call))
        if call.method == ABANDON:
            return {}
        if "inputResponses" in call.params and any(
            DECLINED in each for each in call.params["inputResponses"].values()
        ):
            raise Failure(
                "declined",
                "This app could not answer the backend's question. Make the call from another app.",
            )
        call.capabilities = relayed_capabilities(call.capabilities, self._relay)
        result = await request_modern(self.connection, call)
        if "taskId" in result:
            working = result.get("status") in ("working", "input_required")
            self._tasks.put(str(result["taskId"])[:256], True, TASK_SECONDS if working else 0)
        return without_internal_keys(result)

    def has_work(self) -> bool:
        return self.has_tasks()

    def has_tasks(self) -> bool:
        return any(self._tasks.values())

    def runs_task(self, task_id: object) -> bool:
        return bool(self._tasks.get(str(task_id)[:256]))

    def set_relay(self, relay: Set[str]) -> None:
        self._relay = relay

    async def ping(self, call: Call) -> None:
        await request_modern(self.connection, replace(call.then("server/discover", {}), is_probe=True))

    async def probe(self, call: Call) -> None:
        with suppress(RpcError):
            await self.ping(call)

    def on_request(self, message: Json, during: PendingRequest | None) -> None:
        """Ignores it: a modern server may send no requests, and its client no responses."""

    def on_notification(self, method: str, params: Json, during: PendingRequest | None) -> None:
        if method == "notifications/message":
            self._route_log_message(params, during)
            return
        meta = object_at(params, "_meta")
        is_cancellation = method == "notifications/cancelled"
        subscription_id = params.get("requestId") if is_cancellation else meta.get(messages.SUBSCRIPTION_ID)
        stream = during
        if stream is None and type(subscription_id) is int:
            stream = self.connection.open.get(subscription_id)
        if stream is None or stream.call.method != LISTEN:
            if method in LIST_CHANGES:
                self.on_change(LIST_CHANGES[method])
        elif is_cancellation:
            self.connection.cancel(stream)
            stream.settle({})
        else:
            stream.notify(notification(method, params | {"_meta": without(meta, messages.SUBSCRIPTION_ID)}))

    def _route_log_message(self, params: Json, during: PendingRequest | None) -> None:
        if during:
            candidates = [during]
        else:
            calls = [each for each in self.connection.open.values() if each.call.method in ASKING_METHODS]
            candidates = with_strictest_redaction(self.if_one_recipient(calls))
        for pending in candidates:
            if wants_log(pending.call, params):
                pending.notify(notification("notifications/message", params))
                return
