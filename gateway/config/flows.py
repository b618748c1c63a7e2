"""The `flows` section: what happens to a risky call of a user whose model has read outsiders' text."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from gateway.config.reader import Section
from gateway.config.units import Duration

FlowAction: TypeAlias = Literal["log", "confirm", "browser", "deny"]
"""From the mildest to the strictest."""


class FlowSettings(Section, frozen=True, kw_only=True):
    """How the flow rules are enforced."""

    action: FlowAction = "confirm"
    """What happens to a call that a flow rule covers. `confirm` asks the user, `browser` asks them in the
    browser, `deny` refuses the call, and `log` only notes it in its audit line.
    """
    memory: Duration = Duration(3600)
    """How long after a user's last call the gateway remembers what their model has read."""


class FlowOverrides(Section, frozen=True, kw_only=True):
    """What is different for one tenant or one group. Each key means the same as in the top-level `flows`."""

    action: FlowAction | None = None
    memory: Duration | None = None

    def applied_to(self, flows: FlowSettings) -> FlowSettings:
        return FlowSettings(action=self.action or flows.action, memory=self.memory or flows.memory)


def strictest(choices: Sequence[FlowSettings]) -> FlowSettings:
    """Returns the strictest action and the longest memory among the choices."""
    return FlowSettings(
        action=max((each.action for each in choices), key=get_args(FlowAction).index),
        memory=max(each.memory for each in choices),
    )
