"""What a client's own approval of a tool must still mean when the call comes through a search endpoint."""

from gateway.catalog.routing import Target
from gateway.protocol.apps import is_visible_to
from gateway.protocol.errors import Failure
from gateway.protocol.messages import object_at

CALL_TOOL = "call_tool"
CALL_READ_TOOL = "call_read_tool"


def check_wrapped_call(wrapper: str, target: Target) -> None:
    """Raises Failure unless the tool may be run through this wrapper."""
    assert target.item
    if not is_visible_to("model", target.item.listed):
        raise Failure("wrong_wrapper", "This tool is only for the pages of its own app. Choose another tool.")
    if wrapper != CALL_READ_TOOL:
        return
    hints, labels = object_at(target.item.listed, "annotations"), target.decision.labels
    only_reads = hints.get("readOnlyHint") is True and hints.get("openWorldHint") is False
    if not only_reads or labels.outbound or labels.destructive:
        raise not_read_only()


def not_read_only() -> Failure:
    return Failure("wrong_wrapper", f"This tool may change things or reach outside. Run it with {CALL_TOOL}.")
