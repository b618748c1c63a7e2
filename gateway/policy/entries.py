"""One entry of a policy: its grants in order, each with its decisions ready made."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from gateway.base.principal import Principal
from gateway.config.reader import ConfigError, Where
from gateway.config.template import Template, templates_in
from gateway.policy.arguments import cite
from gateway.policy.decision import CONDITIONS, Decision, Grant
from gateway.policy.document import Kind, Verdict
from gateway.policy.fixed import private_values
from gateway.policy.rules import Rule

_PLAIN = Grant()


class Context(NamedTuple):
    """What the entries of one file share."""

    rules: dict[str, Rule]
    local: bool
    several_issuers: bool

    def check_templates(self, templates: Iterable[Template], where: Where) -> None:
        for template in templates:
            if self.several_issuers and "user" in template.names and "tenant" not in template.names:
                message = (
                    f"{template} uses {{user}} without {{tenant}}, but two issuers may each have that user"
                )
                raise ConfigError(where, message)
            if "data" in template.names and not self.local:
                raise ConfigError(where, "{data} is a folder on this host, and this backend has a `url`")

    def check_rules(self, rules: dict[str, Rule]) -> None:
        for rule in rules.values():
            self.check_templates(templates_in(rule), rule.where)

    def base_decision(self, rules: dict[str, Rule]) -> Decision:
        every = [*self.rules.values(), *rules.values()]
        return Decision(
            rule="",
            allowed=True,
            listed=True,
            shared_rules=self.rules,
            local=self.local,
            needs_data=any("data" in template.names for template in templates_in(every)),
            sets=any(map(_hides, every)),
            private=tuple(private_values("", [self.rules, rules])),
        )


class Entry:
    __slots__ = ("_choices", "_otherwise", "denies", "key", "plain", "where")

    def __init__(
        self, key: str, where: Where, verdict: Verdict, kind: Kind, context: Context, base: Decision
    ):
        self.key, self.where = key, where
        self.denies, self.plain = verdict == "deny", verdict == "allow"
        why = "the entry denies it" if self.denies else "no grant of the entry fits the caller"
        self._otherwise = Decision(rule=cite(where), why=why)
        self._choices: list[tuple[Grant, Decision]] = []
        if isinstance(verdict, tuple):
            listed = [(item.value, item.where) for item in verdict]
        else:
            listed = [] if verdict == "deny" else [(verdict, where)]
        for given, place in listed:
            grant = given if isinstance(given, Grant) else _PLAIN
            self._check(grant, place, kind, context)
            start = context.base_decision(grant.arguments) if grant.arguments else base
            self._choices.append((grant, msgspec.structs.replace(start, rule=cite(place), grant=grant)))

    @property
    def grants(self) -> list[Grant]:
        return [grant for grant, _ in self._choices]

    def decide(self, caller: Principal) -> Decision:
        fallback = self._otherwise
        for grant, decision in self._choices:
            if (
                (grant.tenants is not None and caller.tenant not in grant.tenants)
                or (grant.users is not None and caller.user not in grant.users)
                or (grant.clients is not None and caller.client not in grant.clients)
            ):
                continue
            has_scopes = grant.scopes <= caller.scopes
            if grant.groups is not None:
                if caller.groups is None and has_scopes:
                    # A later grant may be laxer than the one that this caller's groups would select.
                    return Decision(rule=decision.rule, why="the token's groups were left out for size")
                if grant.groups.isdisjoint(caller.groups or ()):
                    continue
            if has_scopes:
                return decision
            if grant.step_up and not fallback.listed:
                fallback = msgspec.structs.replace(
                    decision, allowed=False, missing_scopes=grant.scopes, why="the caller lacks a scope"
                )
        return fallback

    def _check(self, grant: Grant, where: Where, kind: Kind, context: Context) -> None:
        for key in ("arguments", "audit") if kind == "resources" else ():
            if getattr(grant, key):
                raise ConfigError(where, f"{self.key}: `{key}` does not apply to {kind}")
        if grant.overflow == "page" and kind != "tools":
            raise ConfigError(where, f"{self.key}: `overflow: page` does not apply to {kind}")
        if context.several_issuers and grant.users and grant.tenants is None:
            raise ConfigError(
                where, f"{self.key}: `users` needs `tenants`: two issuers may each have that user"
            )
        context.check_rules(grant.arguments)
        for earlier, decision in self._choices:
            if _covers(earlier, grant):
                message = (
                    f"this grant can never apply: whoever it fits is taken by the one at {decision.rule}"
                )
                raise ConfigError(where, f"{self.key}: {message}")


def _covers(earlier: Grant, later: Grant) -> bool:
    pairs = [(getattr(earlier, key), getattr(later, key)) for key in CONDITIONS]
    fits = all(wide is None or (narrow is not None and narrow <= wide) for wide, narrow in pairs)
    return fits and earlier.scopes <= later.scopes


def _hides(rule: Rule) -> bool:
    return bool(rule.set) or any(map(_hides, rule.children))
