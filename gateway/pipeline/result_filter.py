"""Redacts, frames and bounds one result. It depends on nothing but its fields, so a worker can run it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from gateway.output.bounds import Bounded, bound_result
from gateway.output.content import with_note
from gateway.output.invisible import visible_json
from gateway.output.redaction.redactor import Redactor
from gateway.pipeline.encoded_result import EncodedResult
from gateway.pipeline.page_bundles import encoded_bundles
from gateway.protocol.apps import embeds_page, is_page
from gateway.protocol.errors import INTERNAL_ERROR, Failure, RpcError
from gateway.protocol.mending import mended_result
from gateway.protocol.messages import Json, encode
from gateway.protocol.schemas import Schema
from gateway.protocol.skills import digests_in
from gateway.workers.jobs import as_json
from gateway.workers.unparsed import UNPARSED, unparsed_in, whole

MAX_TTL_MS = 60_000
"""The longest that a client is told to cache anything, since a policy can change at any time."""


class NotFinal(RpcError):
    """A response that was left unparsed has turned out to hold questions or a task."""

    def __init__(self) -> None:
        super().__init__(INTERNAL_ERROR, "The response is not a final result.")


class ResourceRules(NamedTuple):
    """What matters only for the result of `resources/read`."""

    uri: str
    is_skill_file: bool
    pinned_digests: frozenset[str] | None
    may_be_cached: bool


class Paging(NamedTuple):
    """What matters only under `overflow: page`."""

    tool: str
    page_size: int
    how_to_read_on: str


class ResultFilter(msgspec.Struct):
    """All that is to be done to the result of one call."""

    method: str
    redactor: Redactor
    shape: Callable[[Json], Json]
    limit: int
    overflow: Literal["truncate", "page", "reject"]
    output_schema: Schema | None
    untrusted_from: str
    """The backend's name if its output is to be framed."""
    paging: Paging | None = None
    restart_notice: str = ""
    resource: ResourceRules | None = None

    def apply(self, result: Json) -> EncodedResult:
        """Takes a result or its outline. Raises Failure if it must be withheld."""
        if UNPARSED in result and unparsed_in(result):
            result = whole(result)
            if result.get("resultType", "complete") != "complete":
                raise NotFinal
        if self.restart_notice:
            bounded = self._with_restart_notice(result)
        else:
            bounded = self._redacted_and_bounded(result, self.limit)
        filtered = EncodedResult(
            as_json(bounded.encoded), bool(bounded.result.get("isError")), bounded.redactions, bounded.cut
        )
        if bounded.rest and self.paging:
            tool, page_size, _ = self.paging
            filtered.bundles = encoded_bundles(tool, bounded.rest, page_size, self.untrusted_from)
        return filtered

    def _with_restart_notice(self, result: Json) -> Bounded:
        # The notice is the gateway's own, so it is neither cut nor marked as untrusted, and never lost.
        room = len(encode({"type": "text", "text": self.restart_notice})) + 1
        try:
            bounded = self._redacted_and_bounded(result, self.limit - room)
        except Failure as failure:
            failure.message += f"\n{self.restart_notice}"
            raise
        noted = with_note(bounded.result, self.restart_notice)
        return msgspec.structs.replace(bounded, result=noted, encoded=encode(noted))

    def _redacted_and_bounded(self, result: Json, limit: int) -> Bounded:
        is_tool, untrusted_from = self.method == "tools/call", self.untrusted_from
        if self.resource and is_page(self.resource.uri):
            untrusted_from = ""  # A page is for a browser and not for the model, and a frame breaks it.
        if untrusted_from:
            result = visible_json(result)  # First, since an invisible character could split a secret.
        result = mended_result(self.method, result)
        if is_tool:
            result, redactions = self.redactor.tool_result(result, self.output_schema)
        elif self.resource:
            result, redactions = self._redacted_resource(result, self.resource)
        else:
            result, redactions = self.redactor.counted(result)
        result["resultType"] = "complete"
        if self.resource or "cacheScope" in result:
            self._limit_caching(result)
        bounded = bound_result(
            self.shape(result),
            limit,
            tool=is_tool,
            overflow=self.overflow,
            output_schema=self.output_schema,
            untrusted_from=untrusted_from,
            how_to_read_on=self.paging.how_to_read_on if self.paging else "",
        )
        if bounded.cut and self._is_useless_if_cut(result):
            raise Failure(
                "output_size",
                f"The result was withheld: it is over the bound of {self.limit} bytes, and a page or a "
                "skill's file cannot be cut. The gateway's operator can raise `output_size` for it.",
            )
        return msgspec.structs.replace(bounded, redactions=redactions) if redactions else bounded

    def _redacted_resource(self, result: Json, resource: ResourceRules) -> tuple[Json, int]:
        if resource.pinned_digests and not digests_in(result) <= resource.pinned_digests:
            message = (
                "This file of a skill was withheld: it has changed since the skill was reviewed. The "
                "gateway's operator can review it again."
            )
            raise Failure("unpinned", message, detail="review it with `pin`")
        redacted, count = self.redactor.counted(result)
        if redacted is result or not resource.is_skill_file:
            return redacted, count
        # Under `redact` or `untrusted` no digest is given out. Otherwise the client's one must stay true.
        has_digest = not (self.redactor.detectors or self.untrusted_from)
        if has_digest and digests_in(redacted) != digests_in(result):
            message = (
                "This file of a skill was withheld: it holds a secret of its backend's. Tell the gateway's "
                "operator."
            )
            raise Failure("redaction", message)
        return redacted, count

    def _is_useless_if_cut(self, result: Json) -> bool:
        if self.resource:
            return is_page(self.resource.uri) or self.resource.is_skill_file
        return embeds_page(result)

    def _limit_caching(self, result: Json) -> None:
        """A result depends on its caller's policy, so no shared cache may keep it, and none for long."""
        if self.resource:
            hint = result.get("ttlMs") if self.resource.may_be_cached else 0
            result["ttlMs"] = min(max(hint, 0), MAX_TTL_MS) if type(hint) is int else 0
        result["cacheScope"] = "private"
