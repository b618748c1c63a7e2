"""A grant's `approve` key: who else must agree to each call."""

from collections.abc import Iterable

from gateway.config.reader import ExactName, KeyProblem, Section
from gateway.config.units import Duration

MAX_WITHIN = 7 * 86400


class Approvers(Section, frozen=True, kw_only=True):
    """People of the caller's tenant, of whom one must approve each call. The caller is never one of them."""

    groups: frozenset[ExactName]
    """An approver needs one of these groups or roles."""
    within: Duration = Duration(900)
    """How long they have to decide, and then how long the caller has to use the approval."""

    def __post_init__(self) -> None:
        if not self.groups:
            raise KeyProblem("groups", "is empty, so nobody could approve; name a group")
        if any("*" in group for group in self.groups):
            raise KeyProblem("groups", "* is no wildcard here; list each group")
        if self.within > MAX_WITHIN:
            raise KeyProblem("within", "may be 7d at most")


def includes(own: Iterable[Approvers], other: Approvers) -> bool:
    """Whether a call that has all of the `own` approvals also has the other one."""
    return any(each.groups <= other.groups and each.within <= other.within for each in own)
