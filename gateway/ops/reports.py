"""What the operations on a running gateway take and return.

These travel as JSON: through the admin API, between replicas, and out of `--json`. So a new field needs a
default. Times are seconds since the epoch, and a `tenant` of None means every tenant. Any text may come from
a client or a backend.
"""

from typing import Literal, TypeAlias

import msgspec

from gateway.auth.tokens.people import Person
from gateway.policy.disabled import Switch
from gateway.protocol.messages import ListKind
from gateway.telemetry.history.queries import CallGroup
from gateway.telemetry.record import Record

HealthState: TypeAlias = Literal["failing", "erroring", "ok", "unknown", "disabled"]
ItemState: TypeAlias = Literal["served", "disabled", "not_pinned", "pin_changed", "not_listed", "revoked"]
AccessVerdict: TypeAlias = Literal["allow", "confirm", "approve", "step_up"]

SETTLE_SECONDS = 1.5
"""A line is in the history within this time of its request's end."""


class OperationRequest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of requests. A field that is not understood is an error, as it may be meant to narrow one."""


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """The base of results."""

    warnings: list[str] = []
    """Sentences that say where the result may be incomplete or misleading, as when a replica is silent."""


class StatusRequest(OperationRequest, frozen=True, kw_only=True):
    """Asks for the state of the replicas and the backends."""

    probe: bool = False
    """Whether to probe the backends first, which may take two seconds."""
    files: dict[str, str] | None = None
    """The digests of the files to compare with those in force. The default is the answering replica's."""


class ReplicaStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One gateway process."""

    name: str
    host: str
    pid: int
    version: str
    started: float
    ready: bool
    config_file: str
    loaded: float
    """When it last read its files."""
    files: dict[str, str]
    """The digest of each file that it has read."""
    differing_files: list[str] = []
    problems: list[str] = []
    """The parts of its files that are not in force."""


class BackendStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One backend. With replicas, the state is the worst that any of them sees."""

    name: str
    transport: Literal["stdio", "http"]
    state: HealthState
    """`failing` gets no answer, and `erroring` has answered its last few calls with errors."""
    checked: float | None = None
    server: str = ""
    """The name that it gives itself."""
    version: str = ""
    era: str = ""
    instances: int = 0
    last_error: str = ""
    last_error_time: float | None = None
    refused_connections: list[str] = []
    """The latest things that the sandbox has refused to its children, each with what would allow it."""


class Status(Report, frozen=True, kw_only=True):
    """The state of the whole gateway. An operator of one tenant is shown no replicas."""

    well: bool
    replicas: list[ReplicaStatus]
    backends: list[BackendStatus]
    disabled: list[Switch]


class InstancesRequest(OperationRequest, frozen=True, kw_only=True):
    """Chooses instances. `user` is an id or a name."""

    backend: str | None = None
    tenant: str | None = None
    user: str | None = None


class InstanceRow(msgspec.Struct, frozen=True, kw_only=True):
    """A child process, or a session with an HTTP backend. An empty tenant or user means that it is shared."""

    backend: str
    tenant: str
    user: str
    name: str = ""
    replica: str
    pid: int | None
    memory: int | None
    """In bytes, with its descendants."""
    age: float
    idle: float
    state: Literal["starting", "working", "idle", "spare"]


class InstanceList(Report, frozen=True, kw_only=True):
    """The instances that are running, or that have just been stopped."""

    instances: list[InstanceRow]
    user: str | None = None
    """The id that the request's `user` stands for."""


class SwitchRequest(OperationRequest, frozen=True, kw_only=True):
    """Names a backend, or a tool. With `backend`, the name is that of one of its tools."""

    name: str
    backend: str | None = None
    tenant: str | None = None


class Switched(Report, frozen=True, kw_only=True):
    """What has been disabled or enabled."""

    switch: Switch
    everywhere: bool
    """Whether every replica has confirmed it."""


class AuditRequest(OperationRequest, frozen=True, kw_only=True):
    """A search of the history. `user` is an id or a name, and `text` may be anywhere in a line."""

    tenant: str | None = None
    user: str | None = None
    backend: str | None = None
    tool: str | None = None
    method: str | None = None
    outcome: str | None = None
    text: str | None = None
    denied: bool = False
    since: float = 0
    before: float | None = None
    limit: int = 100


class AuditPage(Report, frozen=True, kw_only=True):
    """The latest lines that match, newest first."""

    lines: list[Record]
    older: float | None = None
    """The `before` of the next page, if there is one."""
    until: float | None = None
    """When following, the `since` of the next request."""
    user: str | None = None
    """The id that the request's `user` stands for."""


class ActivityRequest(OperationRequest, frozen=True, kw_only=True):
    """Asks for the calls of the last `seconds`, counted in intervals of `step` seconds."""

    seconds: int = 86400
    step: int = 1800
    tenant: str | None = None
    backend: str | None = None


class Totals(msgspec.Struct, frozen=True, kw_only=True):
    """The calls of one interval or one backend. Durations are those of allowed calls, to within a tenth."""

    calls: int
    """Refused and failed ones too."""
    refused: int
    failed: int
    median_ms: float | None
    p95_ms: float | None


class ActivityReport(Report, frozen=True, kw_only=True):
    """Calls, refusals and latency over time."""

    start: float
    step: int
    intervals: list[Totals]
    """Oldest first, with no gaps. The last one is still under way."""
    total: Totals
    by_backend: dict[str, Totals]
    refusals: dict[str, int]
    """By outcome, the commonest first."""


class AccessRequest(OperationRequest, frozen=True, kw_only=True):
    """Asks who may use what. At most one of `user`, `group` and `tool` is given."""

    user: str | None = None
    group: str | None = None
    tool: str | None = None
    backend: str | None = None
    tenant: str | None = None


class AccessRow(msgspec.Struct, frozen=True, kw_only=True):
    """Says that one person, or whoever meets a grant's conditions, may use one tool, prompt or resource."""

    backend: str
    kind: ListKind
    tool: str
    """As clients see it. It is the policy's pattern where the backend's list is not known."""
    who: str
    """The conditions in words, or the person's name or id."""
    tenant: str = ""
    user: str = ""
    """Empty in a row about a grant."""
    verdict: AccessVerdict
    state: ItemState
    """It cannot be used unless this is `served`. Only a row about a person can be `revoked`."""
    restrictions: list[str]
    """The grant's keys that limit a call, such as `arguments` and `rate`."""
    rule: str


class AccessReport(Report, frozen=True, kw_only=True):
    """Who may use what. People are judged by the groups, scopes and claims of their latest token."""

    rows: list[AccessRow]
    person: Person | None = None
    """Whom the request's `user` stands for."""


class PeopleRequest(OperationRequest, frozen=True, kw_only=True):
    """Chooses people. `text` is part of an id, a name or a group, in any letter case."""

    tenant: str | None = None
    text: str = ""
    offset: int = 0
    limit: int = 100


class PeopleList(Report, frozen=True, kw_only=True):
    """People who have called the gateway, the latest first."""

    people: list[Person]
    total: int


class BackendRequest(OperationRequest, frozen=True, kw_only=True):
    """Names one backend."""

    backend: str


class ToolRow(msgspec.Struct, frozen=True, kw_only=True):
    """One tool of a backend."""

    name: str
    """As clients see it."""
    own_name: str
    description: str
    state: ItemState
    allowed_to: list[str]
    """The conditions of each grant, in words. It is empty if the policy allows the tool to nobody."""
    pin_difference: list[str]
    """How it differs from `tools.lock`. Each line begins with + or -."""


class BackendTools(Report, frozen=True, kw_only=True):
    """The tools of one backend, as it last listed them."""

    tools: list[ToolRow]
    is_pinned: bool
    is_listed: bool
    """False if the backend has not been asked yet. The tools then come from the pins and the policy."""


class UsageRequest(OperationRequest, frozen=True, kw_only=True):
    """Asks for what `diff` needs to know of a running gateway."""

    since: float


class UsageReport(Report, frozen=True, kw_only=True):
    """Who uses the gateway, the names of each backend's tools, and the calls that were made."""

    people: list[Person] = []
    revoked: list[tuple[str, str]] = []
    """The tenant and the id of each of those people who is shut out."""
    tools: dict[str, list[str]] = {}
    calls: list[CallGroup] = []


class ApprovalsRequest(OperationRequest, frozen=True, kw_only=True):
    """Asks for the whole queue, or for one call with its arguments."""

    tenant: str | None = None
    id: str | None = None


class DecisionRequest(OperationRequest, frozen=True, kw_only=True):
    """Names the call to approve or deny."""

    id: str


class ApprovalRow(msgspec.Struct, frozen=True, kw_only=True):
    """One call in the queue. Times are seconds since the epoch."""

    id: str
    status: Literal["confirming", "pending", "approved", "denied"]
    tenant: str
    user: str
    name: str
    client: str
    backend: str
    method: str
    tool: str
    """The backend's own name for the tool or prompt, or the resource's URI."""
    needs: list[tuple[str, ...]]
    """For each of these lists, a member of one of its groups has yet to say yes."""
    approved_by: list[str]
    created: float
    expires: float
    link: str
    arguments: str | None = None
    """As approvers see them. They are given only for a call that was asked for by its id."""


class ApprovalList(Report, frozen=True, kw_only=True):
    """Calls of the queue, oldest first."""

    approvals: list[ApprovalRow]
