"""`server/discover` and the list methods."""

from gateway.catalog.discovery import describe
from gateway.catalog.items import KINDS
from gateway.catalog.merging import merged_list
from gateway.catalog.view import Views
from gateway.pipeline.builtin import search
from gateway.pipeline.builtin.registry import BuiltinTools
from gateway.pipeline.encoded_result import EncodedResult
from gateway.pipeline.flows.tracker import FlowTracker
from gateway.pipeline.request import Request, Result
from gateway.pipeline.result_filter import MAX_TTL_MS
from gateway.protocol.errors import UNAVAILABLE, Failure, Refusal
from gateway.protocol.large_json import LargeJson, encode_in_pieces
from gateway.protocol.messages import APPS, LEGACY, MODERN, Json, object_at
from gateway.workers.pacing import BYTES_AT_A_TIME, encoded_list

_KIND_OF_METHOD = {listed.method: kind for kind, listed in KINDS.items()}


class Lists:
    """The handlers. They answer from the catalog, and add the gateway's own tools."""

    def __init__(self, views: Views, builtin_tools: BuiltinTools, flows: FlowTracker) -> None:
        self._views = views
        self._builtin_tools = builtin_tools
        self._flows = flows

    async def discover(self, request: Request) -> Json:
        description = await describe(self._views.of(request), request)
        return _cacheable({"supportedVersions": [MODERN, *LEGACY]} | description, 0)

    async def list_items(self, request: Request) -> Result:
        if request.params.get("cursor"):
            raise Refusal("malformed", "Unknown cursor: every list comes as one page.")
        kind = _KIND_OF_METHOD[request.method]
        view = self._views.of(request)
        if kind == "tools" and view.is_searched:
            return _cacheable({kind: search.DEFINITIONS}, 0)
        merged = await merged_list(view, request, kind)
        if self._flows.is_on:
            for (backend, _), labels in merged.untrusted.items():
                await self._flows.mark_by_list(request.caller, backend, labels)
        definitions = merged.definitions
        if APPS in object_at(request.channel.capabilities, "extensions"):
            definitions = definitions + merged.tools_for_pages
        if kind == "tools" and (builtin := await self._builtin_tools.definitions(request, merged)):
            definitions = [tool for tool in definitions if tool["name"] not in builtin] + [*builtin.values()]
        if merged.all_backends_down and not definitions:
            raise Failure("backend_down", "No backend is available. Try again later.", code=UNAVAILABLE)
        result = _cacheable({kind: definitions}, min(merged.ttl_ms, MAX_TTL_MS))
        if len(definitions) * merged.largest_size <= BYTES_AT_A_TIME:
            return result
        return await _encoded_gradually(request, result, kind, merged.largest_size)


async def _encoded_gradually(request: Request, result: Json, kind: str, largest_size: int) -> EncodedResult:
    shape = request.channel.shape
    encoded = await encoded_list(
        request.caller, result[kind], largest_size, lambda part: shape({kind: part})[kind]
    )
    return EncodedResult(LargeJson(*encode_in_pieces(shape(result | {kind: []}) | {kind: encoded})))


def _cacheable(result: Json, ttl_ms: int) -> Json:
    return result | {"resultType": "complete", "ttlMs": ttl_ms, "cacheScope": "private"}
