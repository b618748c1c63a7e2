"""One entry of a policy: its grants in order, each with its decisions ready made."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import msgspec

from gateway.base.principal import Principal
from gateway.config.conditions import Conditions
from gateway.config.reader import ConfigError, Where, WrittenKeys
from gateway.config.template import Template, templates_in
from gateway.policy.arguments.checking import cite
from gateway.policy.arguments.rules import Rule
from gateway.policy.arguments.set_values import private_values
from gateway.policy.decision import CONDITIONS, PROTECTIONS, Decision, Grant
from gateway.policy.document import Verdict
from gateway.policy.grant_index import GrantIndex
from gateway.policy.labels import Labels, Outbound, exemptions_of
from gateway.policy.refinement import (
    Effective,
    check_not_overridden,
    has_in_full,
    refine,
    unrefined,
    with_defaults,
)
from gateway.protocol.messages import ListKind

_PLAIN = Grant()
_NO_LABELS = Labels()
_MAX_UNINDEXED_GRANTS = 16
"""Up to this many, trying each grant is quicker than an index."""
_PROTECTIONS_OF_ONE_GRANT = [key for key in PROTECTIONS if key not in ("private", "destructive", "outbound")]
"""The labels are left out, since they hold for a whole entry."""

_Choice: TypeAlias = tuple[Conditions | None, Decision, Effective]
"""A grant's conditions if it has any, its decision, and the grant with all that it inherits."""


class Context(NamedTuple):
    """What the entries of one file share."""

    rules: dict[str, Rule]
    local: bool
    several_issuers: bool
    defaults: Grant | None = None

    def for_kind(self, kind: ListKind) -> "Context":
        """Returns the context without the rules and defaults that do not apply to this kind of entry."""
        context = self._replace(rules={}) if kind == "resources" else self
        if self.defaults is None or kind == "tools":
            return context
        unused = {"arguments", "audit"} if kind == "resources" else set()
        if self.defaults.overflow == "page":
            unused.add("overflow")
        written = WrittenKeys(self.defaults.written - unused)
        return context._replace(defaults=msgspec.structs.replace(self.defaults, written=written))

    def check_defaults(self) -> None:
        if self.defaults is None:
            return
        try:
            self.check_own_rules(self.defaults)
            self.check_users(self.defaults)
        except ValueError as problem:
            raise ConfigError(self.defaults.where, f"defaults: {problem}") from None

    def check_users(self, grant: Grant) -> None:
        has_tenants = grant.tenants is not None or (self.defaults and self.defaults.tenants is not None)
        if self.several_issuers and grant.users and not has_tenants:
            raise ValueError(
                "`users` needs `tenants`: two issuers may each have that user. Name the tenant too"
            )

    def default_conditions(self) -> Conditions | None:
        """Returns what `defaults` asks of every caller. Its `scopes` are added to each grant instead."""
        if self.defaults is None:
            return None
        given = {key: getattr(self.defaults, key) for key in self.defaults.written if key in CONDITIONS}
        given.pop("scopes", None)
        return Conditions(**given) if given else None

    def check_templates(self, templates: Iterable[Template], where: Where) -> None:
        for template in templates:
            if self.several_issuers and "user" in template.names and "tenant" not in template.names:
                message = (
                    f"{template} uses {{user}} without {{tenant}}, but two issuers may each have that user. "
                    "Name the tenant too"
                )
                raise ConfigError(where, message)
            if "data" in template.names and not self.local:
                raise ConfigError(
                    where,
                    "{data} is a folder on this host, and this backend has a `url`; give a folder on the "
                    "backend's host instead",
                )

    def check_rules(self, rules: dict[str, Rule]) -> None:
        for rule in rules.values():
            self.check_templates(templates_in(rule), rule.where)

    def check_own_rules(self, grant: Grant) -> None:
        """Checks a grant's own rules. Raises ValueError if the file's rules would overrule one."""
        self.check_rules(grant.arguments)
        if isinstance(grant.outbound, Outbound):
            self.check_rules(grant.outbound.unless)
        for name, rule in grant.arguments.items():
            # A grant's own `set` takes the place of the file's.
            if name in self.rules and not rule.set:
                check_not_overridden(rule, self.rules[name], name)

    def base_decision(self, *rule_sets: dict[str, Rule]) -> Decision:
        """Returns an allowing decision with all that follows from these rules and the file's."""
        every = [rule for rules in (self.rules, *rule_sets) for rule in rules.values()]
        return Decision(
            rule="",
            allowed=True,
            listed=True,
            shared_rules=self.rules,
            local=self.local,
            needs_data=any("data" in template.names for template in templates_in(every)),
            sets_arguments=any(rule.has_set for rule in every),
            private_values=tuple(private_values("", [self.rules, *rule_sets])),
        )


class Entry:
    """A name or a pattern with its verdict. It allows nothing until `resolve` has been called."""

    __slots__ = (
        "_choices",
        "_default_conditions",
        "_excluded",
        "_index",
        "_otherwise",
        "_verdict",
        "denies",
        "effective",
        "key",
        "labels",
        "plain",
        "refines",
        "where",
    )

    def __init__(self, key: str, where: Where, verdict: Verdict):
        self.key, self.where, self._verdict = key, where, verdict
        self.denies, self.plain = verdict == "deny", verdict == "allow"
        self.labels = _NO_LABELS
        self.refines: Entry | None = None
        """The pattern that its grants add to."""
        self.effective: list[Effective] = []
        """Its grants with what they take over from that pattern, but not yet from `defaults`."""
        why = "the entry denies it" if self.denies else "no grant of the entry fits the caller"
        self._otherwise = self._excluded = Decision(rule=cite(where), why=why)
        self._default_conditions: Conditions | None = None
        self._choices: list[_Choice] = []
        self._index: GrantIndex | None = None

    def resolve(self, pattern: "Entry | None", kind: ListKind, context: Context, base: Decision) -> None:
        """Makes the decisions. `pattern` is the one that this entry refines, and is resolved already."""
        self.refines = pattern
        items = self._items()
        if len(items) > _MAX_UNINDEXED_GRANTS:
            self._index = GrantIndex()
        complete = []
        for given, place in items:
            try:
                complete.append(self._add_grant(given, kind, context))
            except ValueError as problem:
                raise ConfigError(place, f"{self.key}: {problem}") from None
        labels = self.labels = _labels_of(complete)
        for (_, place), effective in zip(items, complete, strict=True):
            grant = effective.grant
            decision = msgspec.structs.replace(
                self._base_for(effective, context) if grant.arguments else base,
                rule=cite(place),
                grant=grant,
                further_rules=effective.further_rules,
                labels=labels,
            )
            has_conditions = not grant.written.isdisjoint(CONDITIONS)
            self._choices.append((grant if has_conditions else None, decision, effective))
        if items and context.defaults:
            self._default_conditions = context.default_conditions()
            why = "the caller does not meet the conditions of `defaults`"
            self._excluded = Decision(rule=cite(context.defaults.where), why=why)

    @property
    def can_be_refined(self) -> bool:
        """Whether it has grants to pass on. An exception to a denial inherits from the next pattern."""
        return bool(self._items())

    @property
    def written_grants(self) -> list[Grant]:
        """The grants as they were typed, without any bare `allow`, which inherits nothing."""
        return [grant for grant, _ in self._items() if grant is not None]

    @property
    def rules(self) -> set[str]:
        """The places in the file that its decisions cite."""
        return {self._otherwise.rule, *(decision.rule for _, decision, _ in self._choices)}

    @property
    def grants(self) -> list[Grant]:
        """The grants with all that they inherit, but for the conditions of `defaults`."""
        return [decision.grant for _, decision, _ in self._choices]

    @property
    def decisions(self) -> list[Decision]:
        """What each grant decides for a caller whom it fits."""
        return [decision for _, decision, _ in self._choices]

    @property
    def default_conditions(self) -> Conditions | None:
        """What the file's `defaults` ask of every caller, besides the conditions of a grant."""
        return self._default_conditions

    @property
    def complete(self) -> list[Effective]:
        """The same, each with the inherited rules that hold beside its own."""
        return [effective for _, _, effective in self._choices]

    def decide(self, caller: Principal) -> Decision:
        """Returns the decision of the first grant that fits the caller, or else a denial."""
        if self._default_conditions is not None and self._default_conditions.fit(caller) != "yes":
            return self._excluded
        choices = self._choices
        if self._index is not None:
            choices = [choices[position] for position in self._index.may_fit(caller)]
        fallback = self._otherwise
        passed_over: tuple[Effective, ...] = ()
        for conditions, decision, effective in choices:
            fit = "yes" if conditions is None else conditions.fit(caller)
            if fit == "yes":
                return _unless_laxer(decision, effective, passed_over) if passed_over else decision
            if fit == "no":
                continue
            if fit == "left_out":
                # A later grant may be laxer than the one that this caller's groups would select.
                left_out = (
                    "groups" if caller.groups is None and decision.grant.groups is not None else "claims"
                )
                return Decision(rule=decision.rule, why=f"the token's {left_out} were left out for size")
            if fit == "maybe_excluded":
                passed_over += (effective,)
            elif decision.grant.step_up and not fallback.listed:
                fallback = msgspec.structs.replace(
                    decision,
                    allowed=False,
                    missing_scopes=decision.grant.scopes,
                    why="the caller lacks a scope",
                )
        return fallback

    def _items(self) -> list[tuple[Grant | None, Where]]:
        """Returns each grant with its place. None stands for a bare `allow`."""
        items: list[tuple[object, Where]]
        if isinstance(self._verdict, tuple):
            items = [(item.value, item.where) for item in self._verdict]
        else:
            items = [] if self._verdict == "deny" else [(self._verdict, self.where)]
        return [(given if isinstance(given, Grant) else None, place) for given, place in items]

    def _add_grant(self, given: Grant | None, kind: ListKind, context: Context) -> Effective:
        """Returns the next grant with all that it inherits. Raises ValueError if it has a mistake."""
        if given is None:
            effective = Effective(_PLAIN)
        else:
            self._check_without(given, context)
            effective = self._inherit(given)
            context.check_own_rules(given)
        complete = with_defaults(effective, context.defaults) if context.defaults else effective
        _check_keys(complete.grant, kind)
        context.check_users(complete.grant)
        if (position := self._first_covering(effective.grant)) is not None:
            place = cite(self._items()[position][1])
            raise ValueError(
                f"this grant can never apply: whoever it fits is taken by the one at {place}. Put this one "
                "first, or remove it"
            )
        self.effective.append(effective)
        if self._index is not None:
            self._index.add(effective.grant)
        return complete

    def _first_covering(self, grant: Grant) -> int | None:
        """Returns the position of the first grant so far that fits whoever this one fits."""
        positions = range(len(self.effective)) if self._index is None else self._index.may_cover(grant)
        return next(
            (position for position in positions if self.effective[position].grant.covers(grant)), None
        )

    def _base_for(self, effective: Effective, context: Context) -> Decision:
        """Thousands of entries may inherit the same rules, so what follows from them is worked out once."""
        if self.refines:
            for _, decision, _ in self.refines._choices[:_MAX_UNINDEXED_GRANTS]:
                if decision.grant.arguments is effective.grant.arguments:
                    return decision
        return context.base_decision(*effective.rule_sets)

    def _inherit(self, own: Grant) -> Effective:
        if self.refines is None:
            return unrefined(own)
        try:
            return refine(own, self.refines.effective, lambda other: self._first_covering(other) is not None)
        except ValueError as problem:
            raise ValueError(f"this refines {self.refines.label}, but {problem}") from None

    def _check_without(self, own: Grant, context: Context) -> None:
        if not own.without:
            return
        in_defaults = context.defaults.written if context.defaults else frozenset()
        absent = own.without - (in_defaults - set(CONDITIONS))
        if self.refines:
            absent -= self.refines.keys_passed_on()
        if not absent:
            return
        key = min(absent)
        if key in in_defaults:
            raise ValueError(
                f"`without` cannot drop `{key}`: the conditions of `defaults` bind every entry. Move that "
                "condition from `defaults` to the entries that need it"
            )
        if self.refines:
            raise ValueError(
                f"`without` has nothing to drop: {self.refines.label} has no `{key}`. Remove it from "
                "`without`"
            )
        raise ValueError(
            f"`without` has nothing to drop: no pattern covers this entry, and `defaults` has no `{key}`. "
            "Remove it from `without`"
        )

    @property
    def label(self) -> str:
        """Names the entry in a message about another one."""
        return f"{self.key!r} on line {self.where.line}"

    def keys_passed_on(self) -> set[str]:
        """Returns the keys that a refining entry inherits. {tenant} in a pattern counts as `tenants`."""
        keys = {key for effective in self.effective for key in effective.grant.written}
        if "{claims." in self.key:
            keys.add("claims")
        return keys | {f"{claim}s" for claim in ("tenant", "user") if f"{{{claim}}}" in self.key}


def _check_keys(grant: Grant, kind: ListKind) -> None:
    for key in ("arguments", "audit"):
        if kind == "resources" and getattr(grant, key):
            raise ValueError(f"`{key}` does not apply to {kind}; remove it")
    if grant.overflow == "page" and kind != "tools":
        raise ValueError(f"`overflow: page` does not apply to {kind}; remove it")
    if grant.step_up and not grant.scopes:
        raise ValueError("`step_up` needs `scopes` to ask for; add them, or remove `step_up`")


def _labels_of(grants: list[Effective]) -> Labels:
    untrusted = any(each.grant.untrusted for each in grants)
    private = {each.grant.private for each in grants}
    outbound = [value for each in grants for value in each.outbound]
    return Labels(
        untrusted=untrusted,
        private=True in private or not (untrusted or False in private),
        destructive=any(each.grant.destructive for each in grants),
        outbound=any(outbound),
        exemptions=exemptions_of(outbound),
    )


def _unless_laxer(decision: Decision, grant: Effective, passed_over: tuple[Effective, ...]) -> Decision:
    """Denies a caller who would shed a protection only because their token does not answer an `unless`."""
    for earlier in passed_over:
        for key in _PROTECTIONS_OF_ONE_GRANT:
            if not has_in_full(grant, earlier, key):
                why = (
                    f"`unless` may exclude the caller, and the next grant that fits lacks this one's `{key}`"
                )
                return Decision(rule=cite(earlier.grant.where), why=why)
    return decision
