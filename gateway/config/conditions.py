"""Conditions on a caller, such as `{groups: [staff], unless: {claims: {type: [guest]}}}`.

A policy's grants have them. Any other section gets the same keys, with the same meaning, by inheriting from
`Conditions` and calling `admits`.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from gateway.base.claims import LEFT_OUT
from gateway.base.principal import Principal
from gateway.config.reader import ExactName, ExactValue, KeyProblem, Section, WrittenKeys

SCOPE = re.compile(r"[!#-\[\]-~]+")
NAME_LISTS = ("groups", "tenants", "users", "clients")
"""The conditions that list names, of which a caller must match one."""

Fit: TypeAlias = Literal["yes", "no", "lacks_scopes", "left_out", "maybe_excluded"]
"""Whether a caller meets conditions. Anything but `yes` means that they do not.

- `lacks_scopes`: they meet all but `scopes`.
- `left_out`: they might, but the groups or a claim that would tell were left out for size.
- `maybe_excluded`: they meet all but `unless`, which matches only because the answer is unknown.
"""

_BOOLEAN_SPELLINGS = {
    True: ("true", "True", "TRUE", "yes", "Yes", "YES"),
    False: ("false", "False", "FALSE", "no", "No", "NO"),
}


class Scope(str):
    """One OAuth scope."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not SCOPE.fullmatch(text):
            raise ValueError(f"{text!r} is not one scope; write several as a list")
        return cls(text)


class UnmetCondition(NamedTuple):
    """One reason why a caller does not meet conditions."""

    key: str
    """As it is written: `groups`, `claims.department` or `unless.clients`."""
    values: list[str]
    """What the condition lists. For `scopes`, only those that the caller lacks."""
    unknown: bool = False
    """Whether it fails only because the token does not tell."""


class Exclusions(Section, frozen=True, kw_only=True):
    """The value of `unless`. A caller who matches any one of its keys is excluded."""

    scopes: frozenset[Scope] | None = None
    """Excludes a token that has one of these scopes."""
    groups: frozenset[ExactName] | None = None
    """Excludes the members of these groups or roles, and callers whose groups are not known."""
    tenants: frozenset[ExactName] | None = None
    """Excludes these tenants."""
    users: frozenset[ExactName] | None = None
    """Excludes these users."""
    clients: frozenset[ExactName] | None = None
    """Excludes these OAuth clients, and any that is not known or that registered itself."""
    claims: dict[str, frozenset[ExactValue]] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Excludes a token in which one of these claims has a listed value, or is missing."""

    def __post_init__(self) -> None:
        _check_claims(self.claims)
        lists = self.lists()
        if not lists:
            raise ValueError("is empty, so it excludes nobody; name someone, or leave it out")
        for label, values in lists.items():
            key = label.partition(".")[0]
            if not values:
                raise KeyProblem(key, "is empty, so it excludes nobody; name someone, or leave it out")
            if key != "scopes" and any("*" in value for value in values):
                raise KeyProblem(key, "* is no wildcard here, so this would exclude nobody; list each name")

    def lists(self) -> dict[str, frozenset[str]]:
        """Returns each list of values that is given, under a label such as `groups` or `claims.type`."""
        given = {key: getattr(self, key) for key in ("scopes", *NAME_LISTS) if getattr(self, key) is not None}
        return given | {f"claims.{name}": values for name, values in self.claims.items()}

    def matches(self, caller: Principal) -> Iterator[tuple[str, bool]]:
        """Yields the label of each list that excludes the caller, and whether the answer is unknown."""
        if self.tenants and caller.tenant in self.tenants:
            yield "tenants", False
        if self.users and caller.user in self.users:
            yield "users", False
        if self.scopes and not self.scopes.isdisjoint(caller.scopes):
            yield "scopes", False
        if self.groups and (caller.groups is None or not self.groups.isdisjoint(caller.groups)):
            yield "groups", caller.groups is None
        if self.clients and (caller.client in self.clients or caller.client_is_unknown):
            yield "clients", caller.client_is_unknown
        for name, values in self.claims.items():
            value = caller.claim(name)
            if value is None or value is LEFT_OUT:
                yield f"claims.{name}", True
            elif not values.isdisjoint(claim_texts(value)):
                yield f"claims.{name}", False

    def joined(self, other: "Exclusions") -> "Exclusions":
        """Returns exclusions that match whoever either one matches."""
        lists: dict[str, Any] = {}
        for key in ("scopes", *NAME_LISTS):
            lists[key] = frozenset([*(getattr(self, key) or ()), *(getattr(other, key) or ())]) or None
        claims = self.claims | other.claims
        for name in self.claims.keys() & other.claims.keys():
            claims[name] = self.claims[name] | other.claims[name]
        return Exclusions(**lists, claims=claims)


class Conditions(Section, frozen=True, kw_only=True):
    """Says which callers something is for. A caller must meet every condition that is given."""

    written: WrittenKeys = WrittenKeys()
    """The keys that are set."""
    scopes: frozenset[Scope] = frozenset()
    """The caller needs all of these scopes."""
    groups: frozenset[ExactName] | None = None
    """The caller needs one of these groups or roles."""
    tenants: frozenset[ExactName] | None = None
    """The caller must belong to one of these tenants."""
    users: frozenset[ExactName] | None = None
    """The caller must be one of these users."""
    clients: frozenset[ExactName] | None = None
    """The caller must use one of these OAuth clients."""
    claims: dict[str, frozenset[ExactValue]] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Each of these claims of the caller's token must have one of the listed values."""
    unless: Exclusions | None = None
    """Excludes a caller who matches any of these conditions, or of whom that is not known."""

    def __post_init__(self) -> None:
        if not self.scopes and "scopes" in self.written:
            raise KeyProblem("scopes", "is empty; if every caller is meant, leave it out")
        _check_claims(self.claims)

    def admits(self, caller: Principal) -> bool:
        return self.fit(caller) == "yes"

    def fit(self, caller: Principal) -> Fit:
        """Judges a caller. This runs for each call, so `unmet` is a separate method."""
        if self.tenants is not None and caller.tenant not in self.tenants:
            return "no"
        if self.users is not None and caller.user not in self.users:
            return "no"
        if self.clients is not None and (caller.client not in self.clients or caller.client_is_dynamic):
            return "no"
        fit: Fit = "yes"
        if self.groups is not None:
            if caller.groups is None:
                fit = "left_out"
            elif self.groups.isdisjoint(caller.groups):
                return "no"
        if self.claims:
            for name, values in self.claims.items():
                value = caller.claim(name)
                if value is LEFT_OUT:
                    fit = "left_out"
                elif values.isdisjoint(claim_texts(value)):
                    return "no"
        if self.unless is not None:
            for _, unknown in self.unless.matches(caller):
                if not unknown:
                    return "no"
                if fit == "yes":
                    fit = "maybe_excluded"
        if not self.scopes or self.scopes <= caller.scopes:
            return fit
        return "lacks_scopes" if fit == "yes" else "no"

    def unmet(self, caller: Principal) -> list[UnmetCondition]:
        """Returns every condition that the caller does not meet, for a message to an operator."""
        unmet = []
        if missing := self.scopes - caller.scopes:
            unmet.append(UnmetCondition("scopes", _sorted(missing)))
        for label, values in self.lists().items():
            held = values_of(caller, label)
            if held is None or values.isdisjoint(held):
                unmet.append(UnmetCondition(label, _sorted(values), unknown=held is None))
        if self.unless is not None:
            excluded = self.unless.lists()
            for label, unknown in self.unless.matches(caller):
                unmet.append(UnmetCondition(f"unless.{label}", _sorted(excluded[label]), unknown))
        return unmet

    def lists(self) -> dict[str, frozenset[str]]:
        """Returns each list of which a caller needs one value, under a label such as `claims.type`."""
        given = {key: getattr(self, key) for key in NAME_LISTS if getattr(self, key) is not None}
        return given | {f"claims.{name}": values for name, values in self.claims.items()}

    def covers(self, narrow: "Conditions") -> bool:
        """Whether every caller who meets `narrow` meets these conditions too."""
        narrow_lists = narrow.lists()
        for label, values in self.lists().items():
            if label not in narrow_lists or not narrow_lists[label] <= values:
                return False
        if self.unless is not None:
            excluded = narrow.unless.lists() if narrow.unless else {}
            if any(not values <= excluded.get(label, set()) for label, values in self.unless.lists().items()):
                return False
        return self.scopes <= narrow.scopes

    def mistakes(self, known_tenants: frozenset[str] | None) -> Iterator[str]:
        """Yields what `check` should report. `known_tenants` is None if an issuer may name any."""
        for label, values in self.lists().items():
            if not values:
                yield f"`{label}` is empty, so this fits nobody; name someone, or leave the key out"
            elif "*" in values:
                yield f"* is no wildcard in `{label}`; if everyone is meant, leave the key out"
        if known_tenants:
            excluded = self.unless.tenants if self.unless else None
            for tenant in sorted({*(self.tenants or ()), *(excluded or ())} - known_tenants):
                yield f"no issuer has the tenant {tenant!r}"


def values_of(caller: Principal, label: str) -> frozenset[str] | None:
    """Returns what the caller has for a label of `Conditions.lists`, or None if that is not known."""
    if label == "tenants":
        return frozenset([caller.tenant])
    if label == "users":
        return frozenset([caller.user])
    if label == "clients":
        return None if caller.client_is_dynamic else frozenset([caller.client])
    if label == "groups":
        return caller.groups
    if label == "scopes":
        return caller.scopes
    value = caller.claim(label.removeprefix("claims."))
    return None if value is LEFT_OUT else frozenset(claim_texts(value))


def claim_texts(value: Any) -> list[str]:
    """Returns a claim's values as a file would spell them: its own, a list's items or an object's keys."""
    texts: list[str] = []
    for item in value if type(value) in (list, dict) else [value]:
        if type(item) is str:
            texts.append(item)
        elif type(item) is bool:
            texts += _BOOLEAN_SPELLINGS[item]
        elif type(item) in (int, float, Decimal):
            texts += [str(item), str(item).removesuffix(".0")]
    return texts


def _check_claims(claims: dict[str, frozenset[ExactValue]]) -> None:
    for name in claims:
        if not name or "{" in name:
            raise KeyProblem("claims", f"{name!r} is not the name of a claim, such as department")


def _sorted(values: frozenset[str]) -> list[str]:
    return sorted(map(str, values))
