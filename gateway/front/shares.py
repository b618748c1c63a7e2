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


class Shares:
    def __init__(self) -> None:
        self._repaid_at: Cache[str, float] = Cache(20_000)
        self._last_tenant = ""
        self._company_until = 0.0

    def wait_for(self, request: Request, size: int) -> float:
        """Seconds until this tenant may send a body of this size. Asked of every request."""
        tenant = request.caller.tenant
        if tenant != self._last_tenant:
            self._company_until = request.started + COMPANY_SECONDS if self._last_tenant else 0
            self._last_tenant = tenant
        if size <= LARGE or request.started > self._company_until or request.limits.large_request_share >= 1:
            return 0
        backlog = (self._repaid_at.get(tenant) or 0) - time.monotonic()
        return max(backlog - BURST_SECONDS / request.limits.large_request_share, 0)

    def decode(self, request: Request, body: bytes | bytearray) -> Any:
        # Asked again: others of the tenant's bodies may have been parsed while this one arrived.
        if wait := self.wait_for(request, len(body)):
            raise over_limit("large_request_share", wait)
        began = time.thread_time()
        try:
            return decode(body)
        finally:
            cost, tenant = (time.thread_time() - began) * WORK_PER_PARSE, request.caller.tenant
            if cost > NOTICEABLE_SECONDS and request.started < self._company_until:
                now = time.monotonic()
                repaid_at = (self._repaid_at.get(tenant) or now) + cost / request.limits.large_request_share
                self._repaid_at.put(tenant, repaid_at, repaid_at - now)
