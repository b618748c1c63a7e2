"""The `approvals` section."""

from gateway.config.reader import Section
from gateway.config.units import Duration
from gateway.config.urls import ServiceUrl


class ApprovalSettings(Section, frozen=True, kw_only=True):
    """How calls that need someone's approval are announced, and how long they wait."""

    notify: ServiceUrl | None = None
    """The URL of a webhook, in Slack's format, that is told of each call that needs `approve`."""
    wait: Duration = Duration(45)
    """How long a call waits for the decision before it answers "pending". Clients give up after about 60s."""
