"""Labels that say what kind of data a tool returns, and what a call of it can do."""

from collections.abc import Iterable
from typing import NamedTuple

from gateway.config.reader import ExactName, KeyProblem, Section
from gateway.config.template import templates_in
from gateway.policy.arguments.keywords import check_argument_names
from gateway.policy.arguments.rules import Rule

LABEL_KEYS = ("untrusted", "private", "destructive", "outbound")


class Outbound(Section, frozen=True, kw_only=True):
    """The long form of `outbound`: the tool can send data out, but some calls keep it inside."""

    unless: dict[str, Rule]
    """A call is exempt if each of these arguments is given and passes its rule, item by item in a list."""
    free: tuple[ExactName, ...] = ()
    """The other arguments that an exempt call may have."""

    def __post_init__(self) -> None:
        if not self.unless:
            raise KeyProblem("unless", "is empty; if no call is exempt, write `outbound: true`")
        check_argument_names(self.unless, "unless")
        check_argument_names(self.free, "free")
        if both := self.unless.keys() & set(self.free):
            raise KeyProblem(
                "free", f"`{min(both)}` has a rule under `unless`, so it is not free; remove it from `free`"
            )
        for name, rule in self.unless.items():
            if rule.has_set:
                raise KeyProblem("unless", f"`{name}`: `set` checks nothing; put it under `arguments`")
            if rule.optional is not None:
                raise KeyProblem(
                    "unless", f"`{name}` must always be given, so `optional` does not apply; remove that key"
                )
        if any("data" in template.names for template in templates_in(self.unless)):
            raise KeyProblem("unless", "{data} cannot be used here; write the folder out")


class Labels(NamedTuple):
    """The labels of a tool, prompt or resource. A label on any grant of its entry holds for all of them."""

    untrusted: bool = False
    """Outsiders may have written its results."""
    private: bool = True
    """Its results must not reach outsiders. As the default, this makes a forgotten label harmless."""
    destructive: bool = False
    outbound: bool = False
    """A call can send data to outsiders."""
    exemptions: tuple[Outbound, ...] = ()
    """An outbound call is exempt only if it passes every one of these. If there is none, no call is."""

    @property
    def is_risky(self) -> bool:
        """Whether a flow rule can cover a call."""
        return self.destructive or self.outbound


def exemptions_of(outbound: Iterable[bool | Outbound]) -> tuple[Outbound, ...]:
    """Combines values of `outbound`. A plain `true` among them exempts nothing."""
    exemptions: dict[int, Outbound] = {}
    for value in outbound:
        if value is True:
            return ()
        if isinstance(value, Outbound):
            exemptions[id(value)] = value
    return tuple(exemptions.values())
