"""The console's buttons. Each has a question that says what it will do, and a function that does it."""

from gateway.auth.tokens.revocations import Revocation
from gateway.console.formats import counted
from gateway.console.operator.visit import Question, Visit
from gateway.ops.errors import OperationError
from gateway.ops.reports import InstancesRequest, PeopleRequest, SwitchRequest
from gateway.ops.revoke import RecordedRevocation


async def ask_to_stop(visit: Visit) -> Question:
    request = _instances(visit)
    running = (await visit.operations.instances.running(visit.operator, request)).instances
    facts = {
        "Backend": request.backend,
        "Tenant": visit.operator.confined(request.tenant),
        "Person": (running[0].name if request.user and running else "") or request.user,
        "Working now": f"{sum(row.state == 'working' for row in running):,}",
    }
    effect = (
        "Calls that are running there fail, and what is kept in memory is lost. The next call starts afresh."
    )
    return Question(f"Stop {counted(len(running), 'instance')}?", facts, effect, "Stop")


async def stop(visit: Visit) -> list[str]:
    request = _instances(visit)
    stopped = await visit.operations.instances.stop(visit.operator, request)
    return [f"Stopped {counted(len(stopped.instances), 'instance')} of {request.backend}.", *stopped.warnings]


def _instances(visit: Visit) -> InstancesRequest:
    return InstancesRequest(
        backend=visit.needed("backend"), tenant=visit.given("tenant"), user=visit.given("user")
    )


async def ask_to_disable(visit: Visit) -> Question:
    effect = (
        "Clients stop seeing it at once, and calls to it are refused until it is enabled. No file is changed."
    )
    return _switch_question(visit, "Disable", effect)


async def ask_to_enable(visit: Visit) -> Question:
    effect = "Those whom the policy allows can use it again at once."
    return _switch_question(visit, "Enable", effect)._replace(is_dangerous=False)


async def disable(visit: Visit) -> list[str]:
    request = _switch(visit)
    switched = await visit.operations.switches.disable(visit.operator, request)
    return [f"Disabled {request.name}.", *switched.warnings]


async def enable(visit: Visit) -> list[str]:
    request = _switch(visit)
    switched = await visit.operations.switches.enable(visit.operator, request)
    return [f"Enabled {request.name}.", *switched.warnings]


def _switch(visit: Visit) -> SwitchRequest:
    backend, tool, tenant = visit.needed("backend"), visit.given("tool"), visit.given("tenant")
    if tool is None:
        return SwitchRequest(name=backend, tenant=tenant)
    return SwitchRequest(name=tool, backend=backend, tenant=tenant)


def _switch_question(visit: Visit, verb: str, effect: str) -> Question:
    tool, tenant = visit.given("tool"), visit.operator.confined(visit.given("tenant"))
    facts = {
        "Backend": visit.needed("backend"),
        "Tool": tool,
        "For": f"The tenant {tenant}" if tenant else "All tenants",
    }
    return Question(f"{verb} this {'tool' if tool else 'backend'}?", facts, effect, verb)


async def ask_to_revoke(visit: Visit) -> Question:
    entry = _revocation(visit)
    effect = "Their calls are refused within a second, and those that are running end."
    if not (entry.client or entry.token_id):
        effect += " Their connected accounts and keys are deleted, and stay so if this is lifted."
    return Question(f"Revoke this {_kind_of(entry)}?", await _facts_of(entry, visit), effect, "Revoke")


async def ask_to_lift(visit: Visit) -> Question:
    effect = "Tokens that this revocation has shut out work again, unless they have expired."
    facts = await _facts_of(_revocation(visit), visit)
    return Question("Lift this revocation?", facts, effect, "Lift", is_dangerous=False)


async def revoke(visit: Visit) -> list[str]:
    recorded = await visit.operations.revocations.revoke(visit.operator, _revocation(visit))
    return [f"Revoked the {_kind_of(recorded.entry)}.", *_warnings_of(recorded)]


async def lift(visit: Visit) -> list[str]:
    recorded = await visit.operations.revocations.lift(visit.operator, _revocation(visit))
    return ["Lifted the revocation.", *_warnings_of(recorded)]


def _revocation(visit: Visit) -> Revocation:
    try:
        return Revocation(
            tenant=visit.given("tenant"),
            user=visit.given("user"),
            client=visit.given("client"),
            token_id=visit.given("token_id"),
        )
    except ValueError as problem:
        raise OperationError(
            f"This address is incomplete: {problem}. Go back, and use the page's own button."
        ) from None


def _kind_of(entry: Revocation) -> str:
    if entry.token_id:
        return "token"
    if entry.client:
        return "client"
    return "person" if entry.user else "whole tenant"


async def _facts_of(entry: Revocation, visit: Visit) -> dict[str, str | None]:
    tenant, name = visit.operator.confined(entry.tenant), None
    if tenant and entry.user:
        request = PeopleRequest(tenant=tenant, text=entry.user)
        found = await visit.operations.access.people(visit.operator, request)
        name = next((person.name for person in found.people if person.user == entry.user), None)
    return {
        "Person": name,
        "User id": entry.user,
        "Tenant": tenant or "All tenants",
        "Client": entry.client,
        "Token": entry.token_id,
    }


def _warnings_of(recorded: RecordedRevocation) -> list[str]:
    if recorded.redis_unreachable:
        return [*recorded.warnings, "Redis cannot be reached, so other replicas may not know of it yet."]
    return recorded.warnings
