"""Questions that a backend puts to the client: elicitation, sampling and roots."""

from collections.abc import Set
from typing import Any

from gateway.protocol.messages import APPS, TASKS, Json, object_at, without

KINDS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}
ASKING_METHODS = frozenset({"tools/call", "prompts/get", "resources/read"})
"""The requests during which a question may be asked."""

MAX_QUESTIONS = 64
"""How many questions one call may have open at once."""

TOOL_USE_FIELDS = ("tools", "toolChoice")
"""A sampling question that has either needs a client that can use tools."""

ASKED_BY = "gateway/backend"
"""The key in a question's `_meta` that names the backend."""

# Inside the gateway every call has the modern form, which cannot say four things that a legacy client and a
# legacy backend can tell each other. These keys and methods carry them. None is ever sent to either side.
DECLINED = "gateway/declined"
"""In place of an answer: the JSON-RPC error with which the client turned the question down."""
ENDED = "gateway/ended"
"""In an `input_required` result: the call ended with this message, until the user has visited a URL."""
UNANSWERABLE = "gateway/unanswerable"
"""A notification: a question was turned down for want of these capabilities."""
WITHDRAWN = "gateway/withdrawn"
"""A notification: the backend no longer waits for the answer under this key."""

_INTERNAL_KEYS = (DECLINED, ENDED)
_KIND_BY_ANSWER_FIELD = {"action": "elicitation", "roots": "roots", "role": "sampling", "model": "sampling"}


def without_internal_keys(value: Json) -> Json:
    """Removes those keys from a client's answer or a backend's result, so that neither can forge them."""
    return without(value, *_INTERNAL_KEYS) if DECLINED in value or ENDED in value else value


def is_relayable(question: Any, relay: Set[str]) -> bool:
    if not isinstance(question, dict) or KINDS.get(str(question.get("method"))) not in relay:
        return False
    params = object_at(question, "params")
    return params.get("mode") != "url" or str(params.get("url")).lower().startswith(("https://", "http://"))


def lacking(question: Json, capabilities: Json) -> Json | None:
    """Returns the capabilities that a client lacks to answer the question, or None if it can answer."""
    kind, params = KINDS[question["method"]], object_at(question, "params")
    declared = capabilities.get(kind)
    feature = None
    if kind == "elicitation":
        feature = "url" if params.get("mode") == "url" else "form"
        # An empty declaration is older than the two modes, and means forms.
        if feature == "form" and (not isinstance(declared, dict) or "url" not in declared):
            feature = None
    elif kind == "sampling" and any(key in params for key in TOOL_USE_FIELDS):
        feature = "tools"
    if isinstance(declared, dict) and (feature is None or feature in declared):
        return None
    return {kind: {feature: {}} if feature else {}}


def relayed_capabilities(capabilities: Json, relay: Set[str]) -> Json:
    """Returns the client's capabilities as a backend is told them, less those that are not relayed."""
    relayed = {}
    for kind in capabilities:
        if kind == "extensions":
            relayed[kind] = {
                name: value for name, value in object_at(capabilities, kind).items() if name in (TASKS, APPS)
            }
        elif kind in relay or kind == "experimental":
            declared = object_at(capabilities, kind)
            relayed[kind] = without(declared, "context") if "context" in declared else declared
    return relayed


def relayed_answers(answers: Json, relay: Set[str]) -> Json:
    """Leaves out answers of a kind that is not relayed. An answer names no kind, so its fields decide."""

    def kinds(answer: Json) -> set[str]:
        return {
            _KIND_BY_ANSWER_FIELD[key] for key in map(str.casefold, answer) if key in _KIND_BY_ANSWER_FIELD
        }

    return {key: answer for key, answer in answers.items() if kinds(answer) <= relay}


def attributed(question: Json, backend: str) -> Json:
    """Adds the asking backend's name. Drops `includeContext`, which asks for other backends' data."""
    params = without(object_at(question, "params"), "includeContext")
    params["_meta"] = object_at(params, "_meta") | {ASKED_BY: backend}
    if question["method"] == "elicitation/create":
        params["message"] = f"[{backend}] {params.get('message', '')}"
    return {"method": question["method"], "params": params}
