"""Shows what a backend has answered to the checks whose `stages` include `result`."""

from msgspec import Raw

from gateway.catalog.routing import Target
from gateway.output.invisible import visible_json
from gateway.output.redaction.redactor import Redactor
from gateway.pipeline.checks.asking import OutsideChecks
from gateway.pipeline.output import Output
from gateway.pipeline.request import Request
from gateway.protocol.errors import Failure, Refusal, RpcError
from gateway.protocol.messages import Json, encode, without
from gateway.workers.pool import workers
from gateway.workers.unparsed import whole_error, whole_result


async def check_result(
    checks: OutsideChecks, request: Request, target: Target, output: Output, result: Json | RpcError
) -> None:
    """Raises Failure if the result is withheld. Otherwise `output` will redact what the checks have found.

    A check sees the whole result, before it is cut or put into pages.
    """
    for name, check in checks.for_stage(target, "result"):
        shown = await workers.run_if_slow(
            request.caller, _as_shown, result, output.redactor, output.removes_invisible
        )
        verdict = await checks.ask(name, check, request, target, "result", shown)
        if verdict.redact:
            output.also_redact(frozenset(verdict.redact))


async def check_error(
    checks: OutsideChecks, request: Request, target: Target, output: Output, error: RpcError
) -> None:
    """A backend's error may quote data just as a result does. The gateway's own errors do not."""
    if isinstance(error, Failure | Refusal):
        return
    waited_before = request.audit.waited_ms
    try:
        await check_result(checks, request, target, output, error)
    finally:
        request.audit.waited_ms = waited_before  # `Sender` counts this wait as the backend's time.


def _as_shown(answer: Json | RpcError, redactor: Redactor, removes_invisible: bool) -> Raw:
    result = (
        {"error": whole_error(answer).as_json()} if isinstance(answer, RpcError) else whole_result(answer)
    )
    result = without(result, "requestState")  # No client can read it, and it may hold a credential.
    if removes_invisible:
        result = visible_json(result, False)
    return Raw(encode(redactor.json(result)))
