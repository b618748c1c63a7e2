"""The parameters that a backend is sent. They are encoded afresh from what was checked."""

from collections.abc import Set
from decimal import Decimal
from typing import Any

from gateway.base.principal import Principal
from gateway.catalog.routing import Target
from gateway.config.settings import Settings
from gateway.pipeline.request import Request
from gateway.protocol.errors import Refusal
from gateway.protocol.messages import Json, is_id
from gateway.protocol.questions import relayed_answers
from gateway.sandbox.folders import data_folder
from gateway.workers.large_requests import UnparsedArguments

_KNOWN = frozenset(
    {"name", "uri", "arguments", "_meta", "inputResponses", "requestState", "ref", "argument", "context"}
    | {"task", "taskId"}
)


def _folded(key: str) -> str:
    """Some parsers take `Name`, or `request_state`, for the field that they know."""
    return key.casefold().replace("_", "").replace("-", "")


_KNOWN_FOLDED = frozenset(map(_folded, _KNOWN))


def passed_on(request: Request, relay: Set[str]) -> Json:
    """A copy of the request's parameters, without those that a backend must not get from a client.

    Unknown fields stay. `requestState` goes, since the backend's own is sealed inside it, and so does
    `task`, which asks for the tasks of 2025 that are not relayed.
    """
    params = request.params.copy()
    if not params.keys() <= _KNOWN and any(_folded(key) in _KNOWN_FOLDED for key in params.keys() - _KNOWN):
        raise Refusal(
            "malformed",
            "A parameter's name differs from a standard one only in its spelling. Use the standard name.",
        )
    params.pop("requestState", None)
    params.pop("task", None)
    if meta := params.pop("_meta", None):
        meta = {
            key: value
            for key, value in meta.items()
            if not key.casefold().startswith("io.modelcontextprotocol/")
        }
        token = meta.get("progressToken", 0)
        if not (is_id(token) or type(token) in (float, Decimal)) or len(str(token)) > 256:
            raise Refusal(
                "malformed", "`progressToken` must be a number or a string of at most 256 characters."
            )
        if meta:
            params["_meta"] = meta
    if "inputResponses" in params:
        answers = params["inputResponses"]
        if not isinstance(answers, dict) or not all(isinstance(answer, dict) for answer in answers.values()):
            raise Refusal("malformed", "`inputResponses` must be an object of objects.")
        params["inputResponses"] = relayed_answers(answers, relay)
    return params


def arguments_in(given: Any) -> Any:
    """A call's arguments as the client gave them. They may be large, so only a job should call this."""
    if type(given) is UnparsedArguments:
        return given.parse()
    return {} if given is None else given


def data_folder_for(settings: Settings, caller: Principal, target: Target) -> str:
    return str(data_folder(settings, target.backend.name, caller))
