"""The step that checks a call's arguments, and makes the parameters that the backend is sent."""

import msgspec
from msgspec import Raw

from gateway.output.redaction.redactor import MARK, Redactor
from gateway.pipeline.params import passed_on
from gateway.pipeline.steps.step import LiveCall, ProposedCall, Step
from gateway.policy.arguments.conversion import converted_arguments
from gateway.protocol.errors import INVALID_PARAMS, Failure, Refusal
from gateway.protocol.messages import Json, encode
from gateway.protocol.mirrors import Mirror, headers_for, mirrored_values
from gateway.protocol.numbers import decimal_count
from gateway.workers.large_requests import CheckedText, UnparsedArguments
from gateway.workers.pool import workers

MAX_AUDITED_SIZE = 1024


class SchemaMismatch(Failure):
    """The arguments pass the policy, but not the tool's own input schema."""

    def __init__(self, problem: str) -> None:
        message = f"The arguments do not fit the tool's schema: {problem}"
        advice = "if the backend takes such arguments, `schema_check: false` leaves this check to it"
        super().__init__("invalid_arguments", message, code=INVALID_PARAMS, detail=advice)
        self.problem = problem


class _Report(msgspec.Struct):
    """What a check has found."""

    arguments: Json | Raw
    """Those to be sent. If they came as text, they are in `text` until that is joined."""
    failure: Failure | None = None
    audited: Json | None = None
    """The arguments that the grant's `audit` names."""
    expected_headers: dict[str, str | None] | None = None
    """What the client's `Mcp-Param-*` headers must say."""
    headers: dict[str, str] | None = None
    """Those headers for the backend."""
    secrets_set: frozenset[str] = frozenset()
    text: CheckedText | None = None


class CheckArguments(Step):
    """The backend gets the checked values in a form that it cannot read another way. See `CheckedText`."""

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
            report = await workers.run_if_slow(
                request.caller, _check, given or {}, proposed, mirrors, redactor
            )
        elif type(given) is UnparsedArguments:
            report = await _check_text(given, proposed, mirrors, redactor)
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
        params["name"] = target.name
        params["arguments"] = proposed.arguments = report.arguments

    async def check_altered(self, call: LiveCall, altered: UnparsedArguments) -> None:
        """For a step that has changed the checked arguments. Raises Failure unless they pass again."""
        request, target, proposed = call.request, call.target, call.proposed
        assert target.item
        grant, mirrors = target.decision.grant, target.item.mirrors
        redactor = target.backend.secrets.redactor(request.caller, {}, grant.redact) if grant.audit else None
        proposed.arguments = {}
        report = await _check_text(altered, proposed, mirrors, redactor)
        if report.audited is not None:
            request.audit.record.arguments = report.audited
        if report.failure:
            report.failure.message = f"An outside check has redacted the arguments. {report.failure.message}"
            raise report.failure
        call.headers = report.headers
        call.params["arguments"] = proposed.arguments = report.arguments


async def _check_text(
    given: UnparsedArguments, call: ProposedCall, mirrors: tuple[Mirror, ...], redactor: Redactor | None
) -> _Report:
    report = await workers.run_if_slow(call.caller, _check, given, call, mirrors, redactor)
    if report.text:
        report.arguments = report.text.joined(given)
    return report


def _check(
    arguments: Json | UnparsedArguments,
    call: ProposedCall,
    mirrors: tuple[Mirror, ...],
    audit_redactor: Redactor | None,
) -> _Report:
    """A job that does all that needs the parsed arguments."""
    try:
        if isinstance(arguments, UnparsedArguments):
            decimals_before = decimal_count.made
            given = arguments.parse()
            sent = _to_send(call, given, may_hold_decimals=decimal_count.made != decimals_before)
            report = _Report({}, text=CheckedText.of(sent, given, arguments))
        else:
            given = arguments
            sent = _to_send(call, given)
            report = _Report(sent)
    except Failure as failure:
        failure.drop_traceback()
        sent = {}
        report = _Report(sent, failure)
    if mirrors:
        report.expected_headers = mirrored_values(mirrors, given)
        report.headers = headers_for(mirrors, sent)
    if call.decision.private_values:
        report.secrets_set = call.decision.secrets_set(call.caller)
    if audit_redactor:
        # A refused call is audited with what the client gave, and an allowed one with what is sent.
        shown = given if report.failure else call.decision.as_shown(sent)
        report.audited = _as_audited(shown, call.decision.grant.audit, audit_redactor)
    return report


def _to_send(call: ProposedCall, given: Json, may_hold_decimals: bool = True) -> Json:
    """Raises Failure if the arguments are not allowed."""
    try:
        return _checked(call, given, must_fit_schema=True, may_hold_decimals=may_hold_decimals)
    except Failure:
        # Most calls are right as they come, so only one that fails is converted, and checked again.
        if call.definition is None or call.input_schema is None:
            raise
        converted = converted_arguments(given, call.definition["inputSchema"])
        if converted is given and call.enforces_schema:
            raise
        return _checked(call, converted, must_fit_schema=call.enforces_schema)


def _checked(
    call: ProposedCall, arguments: Json, must_fit_schema: bool, may_hold_decimals: bool = True
) -> Json:
    arguments = call.decision.checked_arguments(
        arguments, call.caller, call.data_folder, call.definition, partial=call.partial
    )
    if must_fit_schema and call.input_schema:
        problem = call.input_schema.problem(arguments, may_hold_decimals=may_hold_decimals)
        if problem:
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
