"""What `check` finds in a policy that loads."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from gateway.config.reader import Where
from gateway.config.settings import Settings
from gateway.policy.decision import CONDITIONS
from gateway.policy.document import Kind
from gateway.policy.policies import Policy


class Finding(NamedTuple):
    level: Literal["error", "warning"]
    where: Where | str
    text: str


def review(policy: Policy, settings: Settings) -> Iterator[Finding]:
    owned = [issuer.own_tenants for issuer in settings.issuers]
    tenants = None if None in owned else frozenset().union(*filter(None, owned))
    for entry in (entry for kind in get_args(Kind) for entry in policy.entries(kind)):
        if not entry.denies and not entry.grants:
            yield Finding("warning", entry.where, f"{entry.key}: an empty list of grants allows nobody")
        for grant in entry.grants:
            for key in CONDITIONS:
                if getattr(grant, key) == frozenset():
                    yield Finding("error", grant.where, f"{entry.key}: `{key}` is empty, so this fits nobody")
                elif "*" in (getattr(grant, key) or ()):
                    text = f"* is no wildcard in `{key}`; if everyone is meant, leave the key out"
                    yield Finding("error", grant.where, f"{entry.key}: {text}")
            for tenant in sorted((grant.tenants or frozenset()) - tenants) if tenants else ():
                yield Finding(
                    "error", grant.where, f"{entry.key}: no issuer speaks for the tenant {tenant!r}"
                )
    if not any(entry.grants for kind in ("tools", "prompts") for entry in policy.names[kind].entries):
        for name, rule in policy.document.arguments.items():
            yield Finding(
                "warning", rule.where, f"{name}: no tool or prompt is allowed, so this never applies"
            )
