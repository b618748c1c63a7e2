"""The step that asks outside checks about a call's arguments."""

from collections.abc import Awaitable

from msgspec import Raw

from gateway.output.redaction.further import redactor_of_texts
from gateway.pipeline.checks.asking import MAX_REASON, refused_by
from gateway.pipeline.steps.arguments import CheckArguments
from gateway.pipeline.steps.step import LiveCall, ProposedCall, Step
from gateway.policy.stubs import StubbedRedaction
from gateway.protocol.messages import encode
from gateway.workers.large_requests import UnparsedArguments
from gateway.workers.pool import workers


class AskOutsideChecks(Step):
    """Each check may refuse the call, have its user confirm it, or name texts to take out of it."""

    @staticmethod
    def decide(call: ProposedCall) -> None:
        """A dry run contacts no check. One that a policy test does not stub counts as allowing the call."""
        for name in call.decision.grant.checks:
            stub = call.stubbed_checks.get(name) if call.stubbed_checks else None
            if stub == "deny":
                raise refused_by(name, "arguments")
            if stub == "confirm":
                call.require_confirmation(_why_confirm(name, ""))
            elif isinstance(stub, StubbedRedaction):
                call.arguments = redactor_of_texts(stub.redact).data(call.parsed_arguments())
                CheckArguments.decide(call)

    def run(self, call: LiveCall) -> Awaitable[None] | None:
        return self._ask_each(call) if call.target.decision.grant.checks else None

    async def _ask_each(self, call: LiveCall) -> None:
        request, target, checks = call.request, call.target, self.services.checks
        for name, check in checks.for_stage(target, "arguments"):
            shown = await workers.run_if_slow(request.caller, _as_shown, call.proposed)
            verdict = await checks.ask(name, check, request, target, "arguments", shown)
            if verdict.redact:
                texts = frozenset(verdict.redact)
                redacted = await workers.run_if_slow(request.caller, _redacted, call.proposed, texts)
                if target.item is None:  # A resource has nothing but its URI.
                    raise refused_by(name, "arguments", verdict.reason)
                await CheckArguments(self.services).check_altered(call, redacted)
            if verdict.confirm:
                in_browser = verdict.confirm == "browser"
                call.proposed.require_confirmation(_why_confirm(name, verdict.reason), in_browser=in_browser)


def _why_confirm(name: str, reason: str) -> str:
    return f"The check `{name}` asks for confirmation of this call. {reason[:MAX_REASON]}".rstrip()


def _as_shown(call: ProposedCall) -> Raw:
    """Returns the arguments without the secrets that `set` has put in."""
    if call.decision.private_values:
        return Raw(encode(call.decision.as_shown(call.parsed_arguments())))
    return call.arguments if isinstance(call.arguments, Raw) else Raw(encode(call.arguments))


def _redacted(call: ProposedCall, texts: frozenset[str]) -> UnparsedArguments:
    return UnparsedArguments(encode(redactor_of_texts(texts).data(call.parsed_arguments())))
