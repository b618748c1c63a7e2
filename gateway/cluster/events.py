"""Typed events, and the bus that delivers them within one process.

    events.subscribe(SessionEnded, self._stop_instances)
    events.emit(SessionEnded(session=session_id))

To find who reacts to an event, search for its class. The events that also travel between replicas are in
`gateway.cluster.messages`.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from gateway.base.instance_key import InstanceKey
from gateway.base.tasks import FAILURES
from gateway.protocol.messages import ListKind

log = logging.getLogger(__name__)


class Event(msgspec.Struct, frozen=True, kw_only=True):
    """Something that one part of the gateway tells whichever others have subscribed."""


E = TypeVar("E", bound=Event)


class RevocationsChanged(Event, frozen=True, kw_only=True):
    """Someone may have lost access: the revocations have changed, or a signing key was retired."""

    only_tokens: bool = False
    """True if a client has been signed out, which leaves its user's instances and accounts as they are."""


class AccountReplaced(Event, frozen=True, kw_only=True):
    """A user has connected or disconnected their account at a backend."""

    tenant: str
    user: str
    backend: str


class ListChanged(Event, frozen=True, kw_only=True):
    """Clients should read a backend's tools, prompts or resources again."""

    backend: str
    audience: InstanceKey
    """Everyone, a tenant, a user or a session."""
    kind: ListKind


class LeasedInstanceChanged(Event, frozen=True, kw_only=True):
    """An instance that only this replica runs has reported something that the others must learn."""

    backend: str
    instance_key: InstanceKey
    change: str


class EventBus:
    """Calls each subscriber at once, in the order in which they subscribed."""

    def __init__(self) -> None:
        self._handlers: dict[type[Event], list[Callable[[Any], None]]] = defaultdict(list)

    def subscribe(self, kind: type[E], handler: Callable[[E], None]) -> None:
        """The handler gets events of exactly this class."""
        self._handlers[kind].append(handler)

    def emit(self, event: Event) -> None:
        for handler in self._handlers.get(type(event), ()):
            try:
                handler(event)
            except Exception:
                # The other subscribers must still get it, since it may end a call or revoke a user.
                FAILURES.labels("event").inc()
                log.exception("the event %s could not be handled, which is a bug", type(event).__name__)

    def clear(self) -> None:
        self._handlers.clear()
