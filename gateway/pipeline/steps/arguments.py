"""The step that checks a call's arguments, and makes the parameters that the backend is sent."""

import msgspec
from msgspec import Raw

from gateway.output.redaction.redactor import MARK, Redactor
from gateway.pipeline.params import passed_on
from gateway.pipeline.steps.step import LiveCall, ProposedCall, Step
from gateway.policy.arguments.conversion import converted_arguments
from gateway.protocol.budget import OverBudget, budget
from gateway.protocol.errors import INVALID_PARAMS, Failure, Refusal
from gateway.protocol.messages import Json, encode
from gateway.protocol.mirrors import Mirror, headers_for, mirrored_values
from gateway.workers.jobs import Payload
from gateway.workers.large_requests import UnparsedArguments, parse_arguments

MAX_AUDITED_SIZE = 1024


class SchemaMismatch(Failure):
    """The arguments pass the policy, but not the tool's own input schema."""

    def __init__(self, problem: str) -> None:
        message = f"The arguments do not fit the tool's schema: {problem}"
        advice = "if the backend takes such arguments, `schema_check: false` leaves this check to it"
        super().__init__("invalid_arguments", message, code=INVALID_PARAMS, detail=advice)
        self.problem = problem


class _Report(msgspec.Struct):
    """What a check has found. It is small, however large the arguments are."""

    failure: Failure | None = None
    audited: Json | None = None
    """The arguments that the grant's `audit` names."""
    expected_headers: dict[str, str | None] | None = None
    """What the client's `Mcp-Param-*` headers must say."""
    headers: dict[str, str] | None = None
    """Those headers for the backend."""
    secrets_set: frozenset[str] = frozenset()


class CheckArguments(Step):
    """The backend gets the checked values, encoded afresh, so it cannot read them another way."""

    @staticmethod
    def decide(call: ProposedCall) -> None:
        call.arguments = _to_send(call, call.parsed_arguments())

    async def run(self, call: LiveCall) -> None:
        request, target, proposed = call.request, call.target, call.proposed
        params = call.params = passed_on(request, target.backend.settings.relay)
        if target.item is None:  # A resource has no arguments, only the URI that routing has checked.
            params["uri"] = target.name
            return
        given, mirrors, grant = params.get("arguments"), target.item.mirrors, target.decision.grant
        redactor = target.backend.secrets.redactor(request.caller, {}, grant.redact) if grant.audit else None
        if type(given) is dict or given is None:
            try:
                with budget:
                    report = _check(given or {}, proposed, mirrors, redactor)
            except OverBudget:
                report = await self._check_in_worker(proposed, encode(given or {}), mirrors, redactor)
        elif type(given) is UnparsedArguments:
            report = await self._check_in_worker(proposed, given.json, mirrors, redactor)
            given.reservation = None
        else:
            raise Refusal("malformed", "`arguments` must be an object.")
        if mirrors:
            if not request.wrapper:  # A client sets such headers only for a tool that it has in its list.
                request.channel.check_headers(report.expected_headers or {})
            call.headers = report.headers
        if report.audited is not None:
            request.audit.record.arguments = report.audited
        if report.failure:
            raise report.failure
        if report.secrets_set:  # A secret's file may be replaced before the answer comes.
            call.secrets_set = report.secrets_set
            target.backend.secrets.remember_set(request.caller, report.secrets_set)
        params["name"], params["arguments"] = target.name, proposed.arguments

    async def check_altered(self, call: LiveCall, altered: Payload) -> None:
        """For a step that has changed the checked arguments. Raises Failure unless they pass again."""
        request, target, proposed = call.request, call.target, call.proposed
        assert target.item
        grant, mirrors = target.decision.grant, target.item.mirrors
        redactor = target.backend.secrets.redactor(request.caller, {}, grant.redact) if grant.audit else None
        proposed.arguments = {}
        report, checked = await self.services.workers.run_if_slow(
            request.caller, _check_json, altered, proposed, mirrors, redactor
        )
        if report.audited is not None:
            request.audit.record.arguments = report.audited
        if report.failure:
            report.failure.message = f"An outside check has redacted the arguments. {report.failure.message}"
            raise report.failure
        call.headers = report.headers
        call.params["arguments"] = proposed.arguments = Raw(checked)

    async def _check_in_worker(
        self, call: ProposedCall, given: Payload, mirrors: tuple[Mirror, ...], redactor: Redactor | None
    ) -> _Report:
        call.arguments = {}
        report, checked = await self.services.workers.run(
            call.caller, _check_json, given, call, mirrors, redactor
        )
        call.arguments = Raw(checked)
        return report


def _check_json(
    given: Payload, call: ProposedCall, mirrors: tuple[Mirror, ...], redactor: Redactor | None
) -> tuple[_Report, Payload]:
    """A worker's job. The payload that it returns is the arguments to send."""
    report = _check(parse_arguments(given), call, mirrors, redactor)
    return report, encode(call.arguments)


def _check(
    given: Json, call: ProposedCall, mirrors: tuple[Mirror, ...], audit_redactor: Redactor | None
) -> _Report:
    """Does all that needs the parsed arguments. It leaves those to be sent in `call`."""
    report, decision = _Report(), call.decision
    try:
        sent = call.arguments = _to_send(call, given)
    except Failure as failure:
        failure.drop_traceback()
        report.failure, sent = failure, {}
    if mirrors:
        report.expected_headers = mirrored_values(mirrors, given)
        report.headers = headers_for(mirrors, sent)
    if decision.private_values:
        report.secrets_set = decision.secrets_set(call.caller)
    if audit_redactor:
        # A refused call is audited with what the client gave, and an allowed one with what is sent.
        shown = given if report.failure else decision.as_shown(sent)
        report.audited = _as_audited(shown, decision.grant.audit, audit_redactor)
    return report


def _to_send(call: ProposedCall, given: Json) -> Json:
    """Raises Failure if the arguments are not allowed."""
    try:
        return _checked(call, given, must_fit_schema=True)
    except Failure:
        # Most calls are right as they come, so only one that fails is converted, and checked again.
        if call.definition is None or call.input_schema is None:
            raise
        converted = converted_arguments(given, call.definition["inputSchema"])
        if converted is given and call.enforces_schema:
            raise
        return _checked(call, converted, must_fit_schema=call.enforces_schema)


def _checked(call: ProposedCall, arguments: Json, must_fit_schema: bool) -> Json:
    arguments = call.decision.checked_arguments(
        arguments, call.caller, call.data_folder, call.definition, partial=call.partial
    )
    if must_fit_schema and call.input_schema and (problem := call.input_schema.problem(arguments)):
        raise SchemaMismatch(problem)
    return arguments


def _as_audited(arguments: Json, names: tuple[str, ...], redactor: Redactor) -> Json:
    """They are redacted before a cut, which could leave half a secret."""
    chosen = {name: arguments[name] for name in names if name in arguments}
    try:
        redacted = redactor.data(chosen)
    except Failure:  # There is too much to redact.
        redacted = dict.fromkeys(chosen, MARK)
    return {name: _shortened(value) for name, value in redacted.items()}


def _shortened(value: object) -> object:
    encoded = encode(value)
    if len(encoded) <= MAX_AUDITED_SIZE:
        return value
    return encoded[:MAX_AUDITED_SIZE].decode(errors="ignore") + " [cut]"
