"""What is known of one request when it ends: its audit line, and the source of its metrics."""

from datetime import datetime
from typing import Any

import msgspec

MAX_TEXT = 256
"""Text that a client chose, such as a tool's name, is cut to this many characters."""
MAX_DETAIL = 1000
MAX_GROUPS = 50

OPERATOR_PREFIX = "operator:"
"""Begins the `user` of a line about an operator."""
ACTION_PREFIX = "admin/"
"""Begins the `method` of a line about a change that an operator has made."""
READ_PREFIX = "api/"
"""Begins the `method` of a line about any other request to the admin API."""


class Approver(msgspec.Struct, frozen=True):
    """Someone who has approved another's call."""

    user: str
    name: str


class Record(msgspec.Struct, gc=False):
    """The fields of one audit line, in the order in which they are written.

    It holds only JSON values, so it is in no cycle. Without the garbage collector, a field is quicker to set.
    """

    time: datetime
    address: str
    tenant: str = ""
    user: str = ""
    name: str = ""
    """The user's email address or login name, if the token has one."""
    client: str = ""
    token_id: str = ""
    """What `revoke --token-id` takes. It grants nothing."""
    endpoint: str = ""
    """The name of the endpoint that was called. Empty at the gateway's `url` itself."""
    protocol: str = ""
    method: str = ""
    backend: str = ""
    tool: str = ""
    """The name of the tool or prompt, or the resource's URI less its query."""
    decision: str = ""
    """allow or deny."""
    rule: str = ""
    outcome: str = ""
    """ok, or a word from a fixed set that says why not."""
    detail: str = ""
    status: int = 0
    request_bytes: int = 0
    response_bytes: int = 0
    truncated: bool = False
    redactions: int = 0
    """How many values were taken out of the result."""
    duration_ms: float = 0
    backend_ms: float = 0
    groups: list[str] | msgspec.UnsetType | None = msgspec.UNSET
    """Only in a refusal: the caller's groups. None if the provider left them out of the token."""
    count: int | msgspec.UnsetType = msgspec.UNSET
    """Only in a line that sums up a flood: how many requests it stands for."""
    approval: str | msgspec.UnsetType = msgspec.UNSET
    """The id of the call's request in the approval queue."""
    approved_by: tuple[Approver, ...] | msgspec.UnsetType = msgspec.UNSET
    flow: str | msgspec.UnsetType = msgspec.UNSET
    """Only if a flow rule covers the call: the action, the rule, and what caused the caller's marks."""
    trace_id: str | msgspec.UnsetType = msgspec.UNSET
    arguments: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    """Only those that the policy's `audit` names."""
