"""Whom a child works for. That can change, since the first user to call a tool takes a spare child over."""

from concurrent.futures import Future, wait

from gateway.base.principal import Principal
from gateway.sandbox.network.callers_backends import ALL_TENANTS
from gateway.sandbox.network.reserved import RESERVED
from gateway.sandbox.network.this_host import LOOKUP_TIMEOUT


class ServedCallers:
    """The callers of one child. The event loop adds to them, and the child's supervisor reads them."""

    def __init__(self, *, is_shared: bool = False) -> None:
        self.tenant: str | None = ALL_TENANTS if is_shared else ""
        """Empty while the child has no caller, as during a package's download."""
        self._lookups: list[Future[None]] = []

    def add(self, caller: Principal) -> None:
        if not caller.tenant:
            return  # The gateway itself asks, for a list or a probe.
        if self.tenant is not ALL_TENANTS:
            self.tenant = caller.tenant
        if lookups := RESERVED.callers_backends.note(caller):
            self._lookups = list({each for each in (*self._lookups, *lookups) if not each.done()})

    def wait_for_lookups(self) -> None:
        """Returns once the addresses of these callers' HTTP backends are known, or DNS has had its time."""
        if self._lookups:
            wait(self._lookups, LOOKUP_TIMEOUT)
