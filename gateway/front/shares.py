"""Keeps one tenant's large bodies from taking the process's time from the others."""

import time
from typing import Any

from gateway.base.cache import Cache
from gateway.pipeline.limits import over_limit
from gateway.pipeline.request import Request
from gateway.protocol.messages import decode

LARGE = 32 * 2**10
NOTICEABLE_SECONDS = 0.0005
BURST_SECONDS = 0.5
COMPANY_SECONDS = 5
WORK_PER_PARSE = 3
"""Checking, encoding and freeing a message take about twice as long as parsing it."""
DISCARD_SECONDS_PER_BYTE = 0.001 / 2**20
MAX_DISCARD_WAIT = 10
"""Refused bodies no longer add to a wait of this many seconds."""


class Shares:
    def __init__(self) -> None:
        self._repaid_at: Cache[str, float] = Cache(20_000)
        self._last_tenant = ""
        self._company_until = 0.0

    def wait_for(self, request: Request, size: int) -> float:
        """Seconds until this tenant may send a body of this size, which is refused if there are any."""
        tenant = request.caller.tenant
        if tenant != self._last_tenant:
            self._company_until = request.started + COMPANY_SECONDS if self._last_tenant else 0
            self._last_tenant = tenant
        if size <= LARGE or request.started > self._company_until or request.limits.large_request_share >= 1:
            return 0
        share = request.limits.large_request_share
        wait = (self._repaid_at.get(tenant) or 0) - time.monotonic() - BURST_SECONDS / share
        if 0 < wait < MAX_DISCARD_WAIT:  # Refusing takes time too, so a flood gets none of its bodies in.
            wait += self._charge(request, size * DISCARD_SECONDS_PER_BYTE)
        return max(wait, 0)

    def decode(self, request: Request, body: bytes | bytearray) -> Any:
        # Asked again: others of the tenant's bodies may have been parsed while this one arrived.
        if wait := self.wait_for(request, len(body)):
            raise over_limit("large_request_share", wait)
        began = time.thread_time()
        try:
            return decode(body)
        finally:
            cost = (time.thread_time() - began) * WORK_PER_PARSE
            if cost > NOTICEABLE_SECONDS and request.started < self._company_until:
                self._charge(request, cost)

    def _charge(self, request: Request, cost: float) -> float:
        """Returns the seconds that it takes to repay."""
        tenant, now = request.caller.tenant, time.monotonic()
        seconds = cost / request.limits.large_request_share
        repaid_at = (self._repaid_at.get(tenant) or now) + seconds
        self._repaid_at.put(tenant, repaid_at, repaid_at - now)
        return seconds
