"""What a grant takes over from the pattern that its entry refines, and from the file's `defaults`.

`lookup: {rate: 10/minute}` beside `"*": {groups: [hr], redact: [email]}` reads as one more limit on
`lookup`, so it must not open that tool to everyone or switch its redaction off.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from gateway.config.reader import WrittenKeys
from gateway.policy.approvers import includes
from gateway.policy.arguments.checking import cite
from gateway.policy.arguments.rules import Rule
from gateway.policy.decision import CONDITIONS, INHERITED_KEYS, PROTECTIONS, Grant
from gateway.policy.labels import Outbound


class Effective(NamedTuple):
    """A grant with all that it inherits."""

    grant: Grant
    further_rules: tuple[dict[str, Rule], ...] = ()
    """Inherited rules for arguments that the grant has a rule of its own for. Both must pass."""
    further_outbound: tuple[Outbound, ...] = ()
    """Inherited exemptions from `outbound`, if the grant has one of its own. A call must pass them all."""
    dropped: frozenset[str] = frozenset()
    """The keys in its `without`, and in that of the grants that it refines."""

    @property
    def rule_sets(self) -> tuple[dict[str, Rule], ...]:
        return (self.grant.arguments, *self.further_rules)

    @property
    def outbound(self) -> tuple[bool | Outbound, ...]:
        return (self.grant.outbound, *self.further_outbound)


def unrefined(grant: Grant) -> Effective:
    return Effective(grant, dropped=grant.without)


def refine(own: Grant, inherited: Sequence[Effective], is_taken: Callable[[Grant], bool]) -> Effective:
    """Combines a grant with those of its pattern. Raises ValueError if they cannot be combined.

    `is_taken` says whether a grant's callers all get an earlier grant of this one's entry.
    """
    if len(inherited) == 1:
        return _refined(own, inherited[0])
    # With several grants, those matter that a caller of this one could have been given.
    possible: list[Effective] = []
    for other in inherited:
        if _exclude_each_other(own, other.grant) or is_taken(other.grant):
            continue
        if other.grant.covers(own):
            result = _refined(own, other)
            _require_repeated(result, possible, [key for key in INHERITED_KEYS if not _is_condition(key)])
            return result
        possible.append(other)
    _require_repeated(Effective(own), possible or inherited, INHERITED_KEYS)
    return unrefined(own)


def with_defaults(own: Effective, defaults: Grant) -> Effective:
    """Adds the file's `defaults` to a grant. Raises ValueError if they cannot be combined.

    Of their conditions, only `scopes` are added, so that a challenge asks for them all. The others are
    checked before any grant is tried.
    """
    kept = {key for key in defaults.written - own.dropped if key not in CONDITIONS}
    if not (own.grant.scopes or defaults.scopes):
        kept.discard("step_up")
    if not kept and not defaults.scopes and not own.dropped:
        return own
    values, result = _combined(own, Effective(defaults), kept, "`defaults`")
    if defaults.scopes:
        values["scopes"] = own.grant.scopes | defaults.scopes
    if own.dropped:
        values["without"] = own.dropped
    return result._replace(grant=Grant(**values, where=own.grant.where, written=WrittenKeys(values)))


def lacking(own: Effective, other: Effective, keys: Sequence[str]) -> Iterator[str]:
    """Yields the keys that `other` has, and that `own` neither has in full nor drops with `without`."""
    for key in keys:
        if key in other.grant.written and key not in own.grant.without and not has_in_full(own, other, key):
            yield key


def check_not_overridden(own: Rule, outer: Rule, label: str) -> None:
    """Raises ValueError if `outer`, which is applied later, replaces a value that `own` checks or sets."""
    if outer.set and own.set != outer.set and (own.set or own.confines or own.given()):
        raise ValueError(
            f"the rule for `{label}` can never apply: {cite(outer.where)} sets that value. Remove this rule"
        )
    if own.items and outer.items:
        check_not_overridden(own.items, outer.items, f"{label}[]")
    for name, rule in (own.properties or {}).items():
        if name in (outer.properties or {}):
            check_not_overridden(rule, (outer.properties or {})[name], f"{label}.{name}")


def has_in_full(own: Effective, other: Effective, key: str) -> bool:
    """Whether `own` has all that `other` says for this key."""
    if key == "arguments":
        held = [pair for rules in own.rule_sets for pair in rules.items()]
        return all(pair in held for rules in other.rule_sets for pair in rules.items())
    mine, theirs = getattr(own.grant, key), getattr(other.grant, key)
    if key in ("redact", "checks"):
        return set(theirs) <= set(mine)
    if key == "approve":
        return all(includes(own.grant.approvers, each) for each in other.grant.approvers)
    if key == "confirm" and theirs == "browser":
        return bool(mine == "browser")
    if key == "outbound" and mine and theirs:
        return True in own.outbound or all(value in own.outbound for value in other.outbound)
    if key == "unless" and mine:
        return bool(mine.joined(theirs) == mine)
    if key == "claims":
        return bool(theirs.keys() <= mine.keys())
    if key in PROTECTIONS:
        return bool(mine or not theirs)
    # A challenge for scopes protects nothing, so it need not be repeated.
    return key == "step_up" or key in own.grant.written


def _is_condition(key: str) -> bool:
    return key in (*CONDITIONS, "step_up")


def _exclude_each_other(first: Grant, second: Grant) -> bool:
    """Whether no caller fits both. Groups do not count, since a caller may be in many."""
    pairs = [(getattr(first, key), getattr(second, key)) for key in ("tenants", "users", "clients")]
    return any(a is not None and b is not None and a.isdisjoint(b) for a, b in pairs)


def _require_repeated(own: Effective, others: Sequence[Effective], keys: Sequence[str]) -> None:
    missing: dict[str, str] = {}
    for other in others:
        for key in lacking(own, other, keys):
            missing.setdefault(key, cite(other.grant.where))
    if missing:
        places = ", ".join(f"`{key}` ({place})" for key, place in missing.items())
        raise ValueError(
            f"that pattern has several grants, so it is not clear which one this adds to. Write a grant here "
            f"for each of them, with the same conditions, or repeat {places} in this one. "
            f"`without: [KEY]` drops a key instead"
        )


def _refined(own: Grant, inherited: Effective) -> Effective:
    kept = inherited.grant.written - own.without - {"without"}
    if "scopes" in own.written | own.without:
        kept -= {"step_up"}  # It asks for the pattern's scopes, which no longer apply.
    values, result = _combined(Effective(own), inherited, kept, "the pattern")
    grant = Grant(**values, where=own.where, written=WrittenKeys(values))
    return result._replace(grant=grant, dropped=own.without | inherited.dropped)


def _combined(
    own: Effective, inherited: Effective, kept: Collection[str], source: str
) -> tuple[dict[str, Any], Effective]:
    """Returns the values of the combined grant, and `own` with the inherited rules that hold beside them."""
    values: dict[str, Any] = {key: getattr(inherited.grant, key) for key in kept}
    further_rules = inherited.further_rules if "arguments" in kept else ()
    further_outbound = inherited.further_outbound if "outbound" in kept else ()
    for key in own.grant.written:
        mine, theirs = getattr(own.grant, key), values.get(key)
        if not theirs or key not in (*PROTECTIONS, "claims", "unless"):
            values[key] = mine
        elif not mine or (key == "outbound" and theirs is True and mine is not True):
            raise ValueError(
                f"`{key}` adds to that of {source}; to switch that off, write `without: [{key}]`"
            )
        elif key in ("redact", "checks"):
            values[key] = tuple(dict.fromkeys((*theirs, *mine)))
        elif key == "approve":
            values[key] = tuple(dict.fromkeys((*inherited.grant.approvers, *own.grant.approvers)))
        elif key == "confirm":
            values[key] = "browser" if "browser" in (mine, theirs) else True
        elif key == "unless":
            values[key] = theirs.joined(mine)
        elif key == "claims":
            values[key] = theirs | mine
        elif key == "arguments":
            values[key] = theirs | mine
            further_rules = _rules_that_also_hold(mine, inherited, source)
        elif key == "outbound" and theirs is not True:
            values[key] = mine
            further_outbound = (theirs, *further_outbound)
        elif theirs is not True:
            raise NotImplementedError(f"`{key}` is a protection, so this function must say how two combine")
    return values, own._replace(
        further_rules=(*own.further_rules, *further_rules),
        further_outbound=(*own.further_outbound, *further_outbound),
    )


def _rules_that_also_hold(
    own: dict[str, Rule], inherited: Effective, source: str
) -> tuple[dict[str, Rule], ...]:
    replaced = {name: rule for name, rule in inherited.grant.arguments.items() if own.get(name, rule) != rule}
    rule_sets = tuple(filter(None, (replaced, *inherited.further_rules)))
    for rules in rule_sets:
        for name in rules.keys() & own.keys():
            try:
                check_not_overridden(own[name], rules[name], name)
            except ValueError as problem:
                raise ValueError(f"{problem}. `without: [arguments]` drops the rules of {source}") from None
    return rule_sets
