"""The three tools of an endpoint with `search: true`: one finds the others, and two call them."""

from collections.abc import Awaitable
from contextlib import suppress

from msgspec.structs import replace

from gateway.catalog.search import ToolSearch
from gateway.catalog.view import Views
from gateway.pipeline.builtin.registry import BuiltinTools, text_result
from gateway.pipeline.request import Request, Result
from gateway.pipeline.wrapped_calls import CALL_READ_TOOL, CALL_TOOL
from gateway.protocol.errors import Failure, Refusal
from gateway.protocol.messages import Json, encode
from gateway.workers.large_requests import UnparsedArguments, parse_arguments
from gateway.workers.pool import workers

FIND_TOOLS = "find_tools"
DEFAULT_LIMIT = 5
MAX_LIMIT = 50
MAX_QUERY_LENGTH = 1000

_CALL_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "arguments": {"type": "object", "additionalProperties": True}},
    "required": ["name"],
}
DEFINITIONS: list[Json] = [
    {
        "name": FIND_TOOLS,
        "description": "Searches the many tools that are available here, by keywords. Returns the best "
        "matches with their schemas. Search once for each step of a task, and try other words if none fits.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string"},
                "limit": {"type": "integer", "default": DEFAULT_LIMIT},
            },
            "required": ["query"],
        },
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    },
    {
        "name": CALL_READ_TOOL,
        "description": f"Runs a tool from {FIND_TOOLS} that has readOnlyHint true and openWorldHint false.",
        "inputSchema": _CALL_SCHEMA,
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    },
    {
        "name": CALL_TOOL,
        "description": f"Runs any tool from {FIND_TOOLS}. Prefer {CALL_READ_TOOL} where it applies.",
        "inputSchema": _CALL_SCHEMA,
        "annotations": {"readOnlyHint": False, "destructiveHint": True, "openWorldHint": True},
    },
]


class SearchTools:
    """Stands in front of all other tools, the gateway's own included."""

    def __init__(self, views: Views, others: BuiltinTools) -> None:
        self._views = views
        self._others = others
        self._search = ToolSearch()

    def call(self, request: Request) -> Awaitable[Result]:
        """The handler of `tools/call`."""
        if request.caller.endpoint and self._views.of(request).is_searched:
            name = request.params.get("name")
            if name == FIND_TOOLS:
                return self._find(request)
            if name in (CALL_TOOL, CALL_READ_TOOL):
                return self._call_inner(request, name)
        return self._others.call(request)

    async def _call_inner(self, request: Request, wrapper: str) -> Result:
        """Goes on with the request that the client would have made for the tool itself."""
        request.audit.record.tool = wrapper
        given = request.params.get("arguments")
        arguments: Json | UnparsedArguments
        if type(given) is UnparsedArguments:
            name, arguments = await workers.run(request.caller, _large_inner_call, given)
            arguments.reservation, given.reservation = given.reservation, None
        else:
            name, arguments = _inner_call(given)
        params = request.params | {"name": name, "arguments": arguments}
        return await self._others.call(replace(request, params=params, wrapper=wrapper))

    async def _find(self, request: Request) -> Json:
        request.audit.record.tool = request.audit.tool_label = FIND_TOOLS
        query, limit = _query_and_limit(request.params.get("arguments"))
        listed = await self._search.backend_tools(self._views.of(request), request)
        own_tools = list((await self._others.definitions(request, listed.merged)).values())
        if listed.merged.all_backends_down and not own_tools:
            raise Failure("backend_down", "No backend is available. Try again later.")
        found = await self._search.find(listed, own_tools, query, limit)
        # Each definition is sent twice, and as text it may double in size.
        room = request.limits.output_size // 3
        tools = []
        for tool in found:
            if (size := len(encode(tool))) <= room:
                tools.append(tool)
                room -= size
        request.audit.record.truncated = len(tools) < len(found)
        return text_result(encode({"tools": tools}).decode()) | {"structuredContent": {"tools": tools}}


def _query_and_limit(arguments: object) -> tuple[str, int]:
    if not isinstance(arguments, dict) or not isinstance(arguments.get("query"), str):
        raise Failure("invalid_arguments", "Give `query`: a few words on what the tool should do.")
    limit = arguments.get("limit")
    try:
        limit = DEFAULT_LIMIT if limit is None else int(limit)
    except (TypeError, ValueError):
        raise Failure("invalid_arguments", "`limit` must be a number.") from None
    return arguments["query"][:MAX_QUERY_LENGTH], min(max(limit, 1), MAX_LIMIT)


def _inner_call(given: object) -> tuple[str, Json]:
    """Returns the name and the arguments of the tool that is to be run."""
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise Failure("invalid_arguments", f"Give the `name` of a tool that {FIND_TOOLS} has returned.")
    arguments = given.get("arguments")
    if isinstance(arguments, str):  # Models often write an object of no fixed shape as JSON text.
        with suppress(Refusal):
            arguments = parse_arguments(arguments.encode())
    # Arguments that were put beside `name` by mistake would be lost, and the tool would run without them.
    if not isinstance(arguments, dict | None) or given.keys() - {"name", "arguments"}:
        raise Failure("invalid_arguments", "Put the tool's own arguments in one object, under `arguments`.")
    return given["name"], arguments or {}


def _large_inner_call(given: UnparsedArguments) -> tuple[str, UnparsedArguments]:
    """A worker's job."""
    name, arguments = _inner_call(given.parse())
    return name, UnparsedArguments(encode(arguments))
