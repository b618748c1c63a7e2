"""Every message that replicas send each other. This file is the wire format.

A message travels as JSON under a topic. Several classes share a topic, and are told apart by a field that
only one of them has. During a rolling upgrade two releases exchange these, so:

- A field may be added if it has a default. An older replica ignores it.
- A class may be added. An older replica ignores it.
- Any other change must raise VERSION. An older replica then logs that all must be restarted together.
"""

from typing import Any, Literal, TypeAlias

import msgspec

from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.cluster.events import Event
from gateway.protocol.messages import Json, RequestId

VERSION = 1

ErrorKind: TypeAlias = Literal["NotSent", "Failure", "Refusal", "RpcError"]


class Message(Event, frozen=True, kw_only=True):
    """An event that can be sent to other replicas."""

    version: int = VERSION
    """The first release sends no version, and its format is version 1."""


class ContactLost(Message, frozen=True, kw_only=True):
    """Messages to or from this replica may have been missed. It has just joined, was cut off, or is gone."""

    replica: str


class ReplicaLeaving(Message, frozen=True, kw_only=True):
    """A replica is stopping, and has given up its leases."""


class ReceiptRequest(Message, frozen=True, kw_only=True):
    """Asks each replica to say when it has handled the sender's earlier messages."""

    sender: str
    number: int


class Receipt(Message, frozen=True, kw_only=True):
    """Answers the `ReceiptRequest` of this number."""

    sender: str
    number: int


class ReplicaListening(Message, frozen=True, kw_only=True):
    """Where a replica takes connections. The others keep their children away from there."""

    listeners: list[tuple[str, int]]
    """Each host and port."""


class ReplicaQuestion(Message, frozen=True, kw_only=True):
    """Asks each replica for its part of an operator's request. `name` says which type `content` has."""

    sender: str
    number: int
    name: str
    content: Any


class ReplicaAnswer(Message, frozen=True, kw_only=True):
    """Answers the `ReplicaQuestion` of this number."""

    sender: str
    number: int
    content: Any
    error: str = ""


class InstanceChanged(Message, frozen=True, kw_only=True):
    """The replica that runs an instance passes on what affects the others' cached lists."""

    backend: str
    instance_key: InstanceKey = msgspec.field(name="owner")
    change: str
    """The list that has changed, or else `used` or `stopped`."""


class ApprovalChanged(Message, frozen=True, kw_only=True):
    """A request in the approval queue was decided or removed, so the calls that wait for it should look."""

    id: str


class AccountStored(Message, frozen=True, kw_only=True):
    """A user's account at a backend was written, so cached copies of it are out of date."""

    key: tuple[str, str, str]
    """The tenant, the user and the backend."""
    replaced: bool
    """False if only its tokens were refreshed."""
    ended: float | None = None
    """When the account that it replaces was connected."""


class SignInEnded(Message, frozen=True, kw_only=True):
    """A client that signed in through the gateway has been signed out, so its tokens must be refused."""

    sign_in: str


class SessionMessage(Message, frozen=True, kw_only=True):
    """About a client's session. The replica that holds its stream, question or call acts on it."""

    session: str


class SessionNotification(SessionMessage, frozen=True, kw_only=True):
    """A backend's notification for the client, which belongs to no call."""

    notification: Json = msgspec.field(name="deliver")


class SessionAnswer(SessionMessage, frozen=True, kw_only=True):
    """The client's JSON-RPC response to a question."""

    answer: Json


class SessionCancellation(SessionMessage, frozen=True, kw_only=True):
    """The client has cancelled a request."""

    request_id: RequestId = msgspec.field(name="cancel")


class SessionStreamOpened(SessionMessage, frozen=True, kw_only=True):
    """The client has opened a GET stream, which replaces any earlier one."""

    stream_id: str = msgspec.field(name="stream")


class SessionEnded(SessionMessage, frozen=True, kw_only=True):
    """The client has deleted the session, or it was evicted."""

    end: bool = True


class SessionChange(SessionMessage, frozen=True, kw_only=True):
    """A change to what is stored of a session."""

    stored: bool = False
    """Whether the store already has it, and so can say in which order two changes were made."""


class LogLevelSet(SessionChange, frozen=True, kw_only=True):
    """The client has called `logging/setLevel`."""

    log_level: str


class ResourceSubscribed(SessionChange, frozen=True, kw_only=True):
    """The client has called `resources/subscribe`."""

    uri: str = msgspec.field(name="subscribe")


class ResourceUnsubscribed(SessionChange, frozen=True, kw_only=True):
    """The client has called `resources/unsubscribe`."""

    uri: str = msgspec.field(name="unsubscribe")


class ForwardMessage(Message, frozen=True, kw_only=True):
    """Part of a call that one replica forwards to the one that runs the instance."""

    sender: str = msgspec.field(name="from")
    number: int
    """Chosen by the replica that forwarded the call."""
    reads_parts: bool = False
    """Whether its sender knows `ForwardedPart`. The first release does not."""
    transfer: int | None = None
    """If set, the parts of this transfer have come first, and hold this message's large value."""


class ForwardedPart(Message, frozen=True, kw_only=True):
    """A slice of the JSON text of a large value. Sealing and sending it whole would hold up other calls."""

    sender: str
    transfer: int
    """Chosen by the sender."""
    size: int
    """That of the whole text. Zero says that the transfer has been given up."""
    data: bytes


class CallContent(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a `Call` that are sent as they are. The first release accepts no others here."""

    method: str
    params: Json
    credentials: dict[str, str]
    capabilities: Json
    log_level: str | None
    session: str
    param_headers: dict[str, str] | None = msgspec.field(name="mirrored")


class ForwardedCall(ForwardMessage, frozen=True, kw_only=True):
    """Asks the receiver to run a call."""

    backend: str
    instance_key: InstanceKey = msgspec.field(name="owner")
    caller: Principal
    call: CallContent
    detectors: frozenset[str] = frozenset()


class ForwardedCancellation(ForwardMessage, frozen=True, kw_only=True):
    """The sender no longer waits for the call."""

    cancel: bool = True
    timed_out: bool = False
    """Whether the call reached its time limit. Otherwise its client cancelled it, or the cause is unknown."""


class ForwardedNotification(ForwardMessage, frozen=True, kw_only=True):
    """The backend has sent a notification during the call."""

    notification: Json
    ticket: str
    """Names the call if it is parked, and so has had its result. Otherwise it is empty."""


class ForwardedResult(ForwardMessage, frozen=True, kw_only=True):
    """The call has succeeded."""

    result: Json


class ErrorContent(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of an `RpcError`."""

    code: int
    message: str
    data: Any = None
    reason: str = "backend_error"
    detail: str = ""
    status: int = 200
    headers: dict[str, str] = {}
    backend_status: int = 0


class ForwardedError(ForwardMessage, frozen=True, kw_only=True):
    """The call has failed."""

    kind: ErrorKind
    error: ErrorContent


_FORMATS: dict[type[Message], tuple[str, str | None]] = {
    ContactLost: ("lost", None),
    ReplicaLeaving: ("leaving", None),
    ReceiptRequest: ("receipt_request", None),
    Receipt: ("receipt", None),
    ReplicaListening: ("listening", None),
    ReplicaQuestion: ("question", None),
    ReplicaAnswer: ("answer", None),
    InstanceChanged: ("instance", None),
    AccountStored: ("account", None),
    ApprovalChanged: ("approval", None),
    SignInEnded: ("sign-in", None),
    SessionNotification: ("session", "deliver"),
    SessionAnswer: ("session", "answer"),
    SessionCancellation: ("session", "cancel"),
    SessionStreamOpened: ("session", "stream"),
    SessionEnded: ("session", "end"),
    LogLevelSet: ("session", "log_level"),
    ResourceSubscribed: ("session", "subscribe"),
    ResourceUnsubscribed: ("session", "unsubscribe"),
    ForwardedCall: ("forward", "call"),
    ForwardedCancellation: ("forward", "cancel"),
    ForwardedNotification: ("forward", "notification"),
    ForwardedResult: ("forward", "result"),
    ForwardedError: ("forward", "error"),
    ForwardedPart: ("part", None),
}
"""The topic of each class, and the field that tells it from the others of that topic."""


class NewerFormat(Exception):
    """A message comes from a release whose format this one cannot read."""


def topic_of(message: Message) -> str:
    return _FORMATS[type(message)][0]


def read_message(topic: str, content: Json) -> Message | None:
    """Returns None for a kind of message that a later release has added."""
    if content.get("version", VERSION) > VERSION:
        raise NewerFormat
    for kind, (its_topic, field) in _FORMATS.items():
        if its_topic == topic and (field is None or field in content):
            return msgspec.convert(content, kind)
    return None
