"""Revocations that an operator makes through a running gateway, as from the console."""

from collections.abc import Awaitable
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from gateway.auth.tokens.replicated import NotTheTenants
from gateway.auth.tokens.revocations import BY_TENANT, Revocation
from gateway.ops.actions import Actions
from gateway.ops.errors import OperationError
from gateway.ops.operator import Operator, OutOfReach
from gateway.ops.revoke import RecordedRevocation, Revoker, describe_revocation

MAX_REVOCATIONS_OF_TENANT = 1000
"""For a tenant's own operators. Every replica holds the whole list, and a lifted entry stays in it."""


@dataclass
class OperatorRevocations:
    """Confines a `Revoker` to the operator's tenant, and audits what it does."""

    revoker: Revoker
    actions: Actions

    async def in_force(self, operator: Operator) -> list[Revocation]:
        listed = await self.revoker.in_force()
        return [entry for entry in listed.entries if operator.tenant in (None, entry.tenant)]

    async def revoke(self, operator: Operator, entry: Revocation) -> RecordedRevocation:
        entry = _confined(operator, entry, lifted=False)
        if operator.tenant is not None:
            known = [each.target for each in self.revoker.revocations.entries if each.tenant == entry.tenant]
            if len(known) >= MAX_REVOCATIONS_OF_TENANT and entry.target not in known:
                raise OperationError(
                    "Nothing was revoked: your tenant has too many revocations. Ask the gateway's operator."
                )
        return await self._audited(operator, self.revoker.revoke(entry))

    async def lift(self, operator: Operator, entry: Revocation) -> RecordedRevocation:
        return await self._audited(operator, self.revoker.lift(_confined(operator, entry, lifted=True)))

    async def _audited(self, operator: Operator, change: Awaitable[RecordedRevocation]) -> RecordedRevocation:
        try:
            recorded = await change
        except NotTheTenants:
            raise OutOfReach(
                "An operator of all tenants has revoked this, so only they can change that."
            ) from None
        self.actions.record(operator, "revoke", describe_revocation(recorded.entry), recorded.entry.tenant)
        return recorded


def _confined(operator: Operator, entry: Revocation, lifted: bool) -> Revocation:
    if operator.tenant is None:
        since = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    else:
        since = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}{BY_TENANT}"
    return msgspec.structs.replace(entry, tenant=operator.confined(entry.tenant), since=since, lifted=lifted)
