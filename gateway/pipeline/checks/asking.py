"""Asks the outside checks that a grant names. Anything but a clear yes refuses the call."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from msgspec import Raw
from prometheus_client import Counter

from gateway.catalog.routing import Target
from gateway.config.checks import CheckSettings, Stage, WebhookCheck
from gateway.pipeline.checks.formats import Verdict, as_http, read_verdict
from gateway.pipeline.checks.question import question_about
from gateway.pipeline.posting import NoAnswer, Poster
from gateway.pipeline.request import Request
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import FORBIDDEN, UNAVAILABLE, Failure
from gateway.protocol.messages import Json, encode, object_at
from gateway.workers.jobs import LARGE

T = TypeVar("T")
P = ParamSpec("P")

MAX_REASON = 500
"""Characters of a check's own words that a user is shown."""

log = logging.getLogger(__name__)
ANSWERS = Counter(
    "mcp_gateway_checks_total", "Questions put to outside checks, by their answer", ["check", "result"]
)


class OutsideChecks:
    """The services of the config's `checks`."""

    def __init__(self, config: LiveConfig, poster: Poster) -> None:
        self._config = config
        self._poster = poster
        self._failing: set[str] = set()

    def for_stage(self, target: Target, stage: Stage) -> list[tuple[str, CheckSettings]]:
        """Webhooks come first, so that a policy engine decides on the arguments that they have redacted."""
        found = []
        for name in target.decision.grant.checks:
            check = self._config.settings.checks.get(name)
            if check is None:  # A reload has removed it since the call began.
                raise _failed(name, stage, "it is no longer in the config")
            if check.runs_at(stage):
                found.append((str(name), check))
        return sorted(found, key=lambda pair: not isinstance(pair[1], WebhookCheck))

    def of_results(self, target: Target) -> list[str]:
        """Returns the names of those that must see results. One that a reload has removed may be such."""
        checks, names = self._config.settings.checks, target.decision.grant.checks
        return [name for name in names if name not in checks or checks[name].runs_at("result")]

    async def ask(
        self, name: str, check: CheckSettings, request: Request, target: Target, stage: Stage, json: Raw
    ) -> Verdict:
        """Shows a check the arguments or the result. Returns its verdict if that allows the call."""
        question = question_about(request.caller, request.method, target, stage, json)
        began = time.monotonic()
        try:
            url, body, headers = await _off_loop_if(len(json) > LARGE, as_http, check, question)
            answer = await self._poster.post(url, body, headers, check.timeout, check.tls)
            verdict = read_verdict(check, answer)
            if verdict.allow and verdict.confirm and stage == "result":
                raise NoAnswer("it asked for confirmation of a call that has already run")
            if verdict.allow and verdict.redact:
                await _off_loop_if(len(json) > LARGE, _require_present, verdict.redact, json)
        except NoAnswer as problem:
            ANSWERS.labels(name, "failed").inc()
            if name not in self._failing:
                self._failing.add(name)
                log.warning("the check %r has failed, and calls are refused while it does: %s", name, problem)
            raise _failed(name, stage, str(problem)) from None
        finally:
            request.audit.waited_ms += (time.monotonic() - began) * 1000
        self._failing.discard(name)
        ANSWERS.labels(name, _metric_label(verdict)).inc()
        if not verdict.allow:
            raise refused_by(name, stage, verdict.reason)
        return verdict

    async def require_plain_yes(self, request: Request, target: Target, params: Json) -> None:
        """For a completion or a request about a skill, which can be neither confirmed nor redacted."""
        arguments = target.decision.as_shown(object_at(object_at(params, "context"), "arguments"))
        if typed := object_at(params, "argument"):
            arguments = arguments | {typed["name"]: typed["value"]}
        for name, check in self.for_stage(target, "arguments"):
            verdict = await self.ask(name, check, request, target, "arguments", Raw(encode(arguments)))
            if verdict.confirm or verdict.redact:
                raise refused_by(name, "arguments", verdict.reason)


def refused_by(name: str, stage: Stage, reason: str = "") -> Failure:
    """The reason is left out of the audit line, since it may quote what the check has found."""
    if stage == "arguments":
        message = f"The check `{name}` has refused this call, so it was not made."
    else:
        message = f"The call did run, but the check `{name}` has withheld its result."
    message = f"{message} {reason[:MAX_REASON]}".rstrip()
    return Failure("check_refused", message, code=FORBIDDEN, detail=f"the check `{name}` refused the {stage}")


def _failed(name: str, stage: Stage, problem: str) -> Failure:
    if stage == "arguments":
        message = f"The check `{name}` gave no usable answer, so the call was not made. Try again later."
    else:
        message = f"The call did run, but its result was withheld: the check `{name}` gave no usable answer."
    return Failure("check_failed", message, code=UNAVAILABLE, detail=f"the check `{name}`: {problem}")


def _require_present(texts: tuple[str, ...], json: Raw) -> None:
    """A text that is not there was probably misquoted, and what the check has found would get through."""
    shown = bytes(json)
    for text in texts:
        if not text or "\0" in text or encode(text)[1:-1] not in shown:
            raise NoAnswer("a text in its `redact` is not in any string or number that it was shown")


def _metric_label(verdict: Verdict) -> str:
    if not verdict.allow:
        return "deny"
    if verdict.confirm:
        return "confirm"
    return "redact" if verdict.redact else "allow"


async def _off_loop_if(is_large: bool, work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """A thread will do: hashing releases Python's global lock, and each single search is short."""
    if is_large:
        return await asyncio.to_thread(work, *arguments, **options)
    return work(*arguments, **options)
