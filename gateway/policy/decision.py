"""Grants, and what one of them decides for a caller."""

import copy
from contextlib import suppress
from typing import Literal, TypeAlias, get_args

import msgspec

from gateway.base.principal import Principal
from gateway.config.conditions import NAME_LISTS, Conditions
from gateway.config.reader import ExactName, KeyProblem, Where
from gateway.config.template import MissingSecret, Template
from gateway.config.units import Duration, Rate, Size
from gateway.output.bounds import MIN_OUTPUT_SIZE
from gateway.output.redaction.detectors import Detector
from gateway.output.redaction.given_secrets import secrets_in
from gateway.policy.approvers import Approvers
from gateway.policy.arguments.checking import ArgumentChecker, fold_case
from gateway.policy.arguments.declared import declared_arguments
from gateway.policy.arguments.keywords import check_argument_names
from gateway.policy.arguments.paths import MAX_PATH_LENGTH, has_dot_segment, lenient_form
from gateway.policy.arguments.rules import Rule
from gateway.policy.arguments.set_values import hide_set_values, masked
from gateway.policy.labels import Labels, Outbound
from gateway.protocol.errors import Failure
from gateway.protocol.messages import Json, object_at

CONDITIONS = ("scopes", *NAME_LISTS, "claims", "unless")
"""The keys of a grant that say whom it fits."""
PROTECTIONS = (
    "arguments",
    "redact",
    "untrusted",
    "private",
    "destructive",
    "outbound",
    "confirm",
    "approve",
    "checks",
)
"""The keys that add to what a grant inherits. Any other key replaces the inherited value."""
InheritedKey: TypeAlias = Literal[
    "scopes",
    "step_up",
    "groups",
    "tenants",
    "users",
    "clients",
    "claims",
    "unless",
    "arguments",
    "rate",
    "timeout",
    "output_size",
    "overflow",
    "redact",
    "untrusted",
    "private",
    "destructive",
    "outbound",
    "confirm",
    "approve",
    "checks",
    "audit",
]
INHERITED_KEYS: tuple[str, ...] = get_args(InheritedKey)


class Grant(Conditions, frozen=True, kw_only=True):
    """Says who may use a tool, prompt or resource, and under which restrictions."""

    where: Where = Where()
    step_up: bool = False
    """Shows it to callers who lack `scopes` too. Their call gets a 403 that asks for those scopes."""
    arguments: dict[str, Rule] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Rules for the call's arguments, by name."""
    rate: Rate | None = None
    """The rate limit for each user, such as 10/minute."""
    timeout: Duration | None = None
    """How long a call may run. Progress does not extend it."""
    output_size: Size | None = None
    """The largest result that is returned whole, such as 64KiB."""
    overflow: Literal["truncate", "page", "reject"] = "truncate"
    """What happens to a result that is larger than `output_size`."""
    redact: tuple[Detector, ...] = ()
    """What to remove from results: the names of detectors, or patterns written as /regex/."""
    untrusted: bool = False
    """Labels the result's text as outside content, which the model should not obey."""
    private: bool | None = None
    """Labels the result as data that must not reach outsiders. The default is true, unless `untrusted`."""
    destructive: bool = False
    """Labels the call as one that deletes or overwrites something."""
    outbound: bool | Outbound = False
    """Labels the call as one that can send data to outsiders."""
    confirm: bool | Literal["browser"] = False
    """Asks the user to confirm each call. With `browser`, an answer from their client does not count."""
    approve: Approvers | tuple[Approvers, ...] | None = None
    """Has someone else approve each call. With a list, each item must be satisfied."""
    checks: tuple[ExactName, ...] = ()
    """The names of the outside checks, from the config's `checks`, that are asked about each call."""
    audit: tuple[ExactName, ...] = ()
    """The names of the arguments to record in the audit log."""
    without: frozenset[InheritedKey] = frozenset()
    """Keys that are not taken over from the file's `defaults`, or from the pattern that is refined."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overflow == "page" and (self.output_size or MIN_OUTPUT_SIZE) < MIN_OUTPUT_SIZE:
            raise KeyProblem(
                "output_size",
                f"pages need {MIN_OUTPUT_SIZE} bytes or more; raise it, or remove `overflow: page`",
            )
        check_argument_names(self.arguments, "arguments")
        check_argument_names(self.audit, "audit")

    @property
    def approvers(self) -> tuple[Approvers, ...]:
        """`approve` as a list."""
        return (self.approve,) if isinstance(self.approve, Approvers) else self.approve or ()


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    """What a policy says about one use. It is made on loading, and shared by the callers that it fits."""

    rule: str
    """The file and line that decided, or "default deny"."""
    allowed: bool = False
    listed: bool = False
    missing_scopes: frozenset[str] = frozenset()
    """All the scopes of a `step_up` grant, when the caller lacks any."""
    grant: Grant = Grant()
    """The grant that applies, with all that it inherits."""
    further_rules: tuple[dict[str, Rule], ...] = ()
    """Inherited rules for arguments that the grant has a rule of its own for."""
    labels: Labels = Labels()
    """The labels of the whole entry, whichever of its grants has them."""
    why: str = ""
    """The reason for a denial, which `explain` prints."""
    shared_rules: dict[str, Rule] = {}
    """The file's own `arguments`."""
    local: bool = False
    """Whether the backend runs on this host, so that symlinks in paths can be followed."""
    needs_data: bool = False
    """Whether any rule uses {data}."""
    sets_arguments: bool = False
    """Whether any rule has `set`."""
    private_values: tuple[tuple[str, Template], ...] = ()
    """What `set` takes from the gateway's host, by the key that it is sent under."""
    is_template: bool = False

    @property
    def rule_sets(self) -> tuple[dict[str, Rule], ...]:
        return (self.grant.arguments, *self.further_rules, self.shared_rules)

    def checked_arguments(
        self,
        arguments: Json,
        caller: Principal,
        data: str = "",
        definition: Json | None = None,
        *,
        partial: bool = False,
    ) -> Json:
        """Returns the arguments to send to the backend, or raises Failure.

        `definition` is the backend's own tool or prompt. It tells which of the file's rules are about
        arguments that this one has, and so must be given or set. With `partial`, no argument is required.
        """
        if not self.shared_rules and not self.grant.arguments:
            return arguments
        return self._checked(
            arguments, ArgumentChecker(caller, data, self.local, partial=partial), definition
        )

    def as_shown(self, sent: Json) -> Json:
        """Returns checked arguments with private values masked, for a user or a log."""
        if self.private_values:
            for rules in self.rule_sets:
                sent = masked(rules, sent)
        return sent

    def secrets_set(self, caller: Principal) -> frozenset[str]:
        """Returns the secrets that `set` sends for this caller, so that they can be redacted."""
        found: frozenset[str] = frozenset()
        for name, template in self.private_values:
            with suppress(MissingSecret):
                found |= secrets_in(name, template, caller)
        return found

    def as_listed(self, definition: Json) -> Json:
        """Returns a tool or prompt without the arguments that `set` supplies."""
        if not self.sets_arguments:
            return definition
        listed = copy.deepcopy(definition)
        schema = object_at(listed, "inputSchema")
        for rules in self.rule_sets:
            hide_set_values(rules, schema, schema)
            if type(listed.get("arguments")) is list:
                fixed = [name for name, rule in rules.items() if rule.set]
                listed["arguments"] = [
                    item
                    for item in listed["arguments"]
                    if type(item) is dict and item.get("name") not in fixed
                ]
        return definition if listed == definition else listed

    def checked_completion(
        self, argument: Json, context: Json, caller: Principal, data: str = ""
    ) -> Json | None:
        """Returns the context arguments to send, or None if a completion could reveal what is forbidden."""
        if self.is_template:
            typed = "".join(f"/{value or '_'}" for value in (argument.get("value"), *context.values()))
            loose = lenient_form(typed[:MAX_PATH_LENGTH])
            absolute = "//" in loose.replace("://", ":")
            return None if len(typed) > MAX_PATH_LENGTH or has_dot_segment(loose) or absolute else context
        if fold_case(str(argument.get("name"))) in map(
            fold_case, (*self.shared_rules, *self.grant.arguments)
        ):
            return None
        try:
            return self._checked(context, ArgumentChecker(caller, data, self.local, partial=True), None)
        except Failure:
            return None

    def _checked(self, arguments: Json, check: ArgumentChecker, definition: Json | None) -> Json:
        own, shared = self.grant.arguments, self.shared_rules
        check.check_key_case(shared | own, arguments)
        arguments = check.checked_members(own, arguments)
        if not shared and not self.further_rules:
            return arguments
        optional = [name for name, rule in own.items() if rule.optional]
        for rules in self.further_rules:
            arguments = check.checked_members(rules, arguments, optional=optional)
        applying = {name: rule for name, rule in shared.items() if self._applies(name, arguments, definition)}
        return check.checked_members(applying, arguments, optional=optional)

    def _applies(self, name: str, arguments: Json, definition: Json | None) -> bool:
        """Whether the file's own rule for this argument applies to this call."""
        rule, own = self.shared_rules[name], self.grant.arguments.get(name)
        if own and rule.set and any(name in rules and rules[name].set for rules in self.rule_sets[:-1]):
            return False
        if own or name in arguments:
            return True
        if not rule.sets and not rule.needed:
            return False
        return rule.sets if definition is None else name in declared_arguments(definition)


DEFAULT_DENY = Decision(rule="default deny", why="no entry matches")
