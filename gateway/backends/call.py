"""A call, as the backend layer is given it. It holds neither the client's token nor its headers."""

from collections.abc import Callable

import msgspec

from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.config.settings import Limits
from gateway.protocol.messages import Json

ABANDON = "gateway/abandon"
"""The method of a call that gives up a parked one."""


def ignore(message: Json) -> bool:
    return False


def never() -> bool:
    return False


class Call(msgspec.Struct):
    """One modern request: answered by any number of notifications, then one result."""

    instance_key: InstanceKey
    caller: Principal
    method: str
    params: Json
    """Its `_meta` holds none of the per-request protocol fields: those are below."""
    limits: Limits
    credentials: dict[str, str]
    """The headers that carry this backend's credential or, for a child, the variables with a user's keys."""
    capabilities: Json = {}
    log_level: str | None = None
    session: str = ""
    param_headers: dict[str, str] | None = None
    """The tool's `Mcp-Param-*` headers."""
    notify: Callable[[Json], bool] = ignore
    """Passes a notification to the client. Returns False once nobody listens."""
    detectors: frozenset[str] = frozenset()
    """The patterns that are redacted from what comes back on this call."""
    is_probe: bool = False
    """Whether it only checks that the backend still answers."""
    has_timed_out: Callable[[], bool] = never
    """Asked when the call is cancelled, to tell its time limit from a client that no longer wants it."""

    def then(self, method: str, params: Json) -> "Call":
        """Returns a request of the gateway's own, for the same instance and caller."""
        return Call(self.instance_key, self.caller, method, params, self.limits, self.credentials)
