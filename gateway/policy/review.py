"""What `check` finds in a policy that loads."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gateway.config.conditions import NAME_LISTS
from gateway.config.reader import Where
from gateway.config.settings import Settings
from gateway.policy.entries import Entry
from gateway.policy.policies import Policy
from gateway.policy.review_approvals import needs_of_sign_in
from gateway.protocol.messages import LIST_KINDS


class Finding(NamedTuple):
    """A mistake, or a likely one, that `check` reports."""

    level: Literal["error", "warning"]
    where: Where | str
    text: str


def known_tenants(settings: Settings) -> frozenset[str] | None:
    """Returns None if an issuer may name any tenant."""
    owned = [issuer.own_tenants for issuer in settings.issuers]
    return None if None in owned else frozenset().union(*filter(None, owned))


def review(policy: Policy, settings: Settings) -> Iterator[Finding]:
    tenants = known_tenants(settings)
    for entry in (entry for kind in LIST_KINDS for entry in policy.entries(kind)):
        if not entry.denies and not entry.grants:
            yield Finding(
                "warning",
                entry.where,
                f"{entry.key}: an empty list of grants allows nobody; add a grant, or write `deny`",
            )
        yield from _callers_who_lose(entry)
        for grant in entry.written_grants:
            for text in grant.mistakes(tenants):
                yield Finding("error", grant.where, f"{entry.key}: {text}")
    for where, text in needs_of_sign_in(policy.document, settings):
        yield Finding("warning", where, text)
    for key in policy.document.overrides:
        entries = [table.find(key.value) for table in policy.names.values()]
        if not any(entries):
            yield Finding(
                "warning",
                key.where,
                f"overrides: no entry allows {key.value!r}, so nobody sees this; allow it, or remove the "
                "override",
            )
    if defaults := policy.document.defaults:
        for text in defaults.mistakes(tenants):
            yield Finding("error", defaults.where, f"defaults: {text}")
    if not any(entry.grants for kind in ("tools", "prompts") for entry in policy.names[kind].entries):
        for name, rule in policy.document.arguments.items():
            yield Finding(
                "warning",
                rule.where,
                f"{name}: no tool or prompt is allowed, so this never applies; allow one, or remove the rule",
            )


def _callers_who_lose(entry: Entry) -> Iterator[Finding]:
    """Warns if an entry names other callers than its pattern, as that is often meant as "these too"."""
    if entry.refines is None:
        return
    pattern = entry.refines.label
    written = entry.written_grants
    for key in NAME_LISTS:
        before = {name for grant in entry.refines.grants for name in getattr(grant, key) or ()}
        after = [getattr(grant, key) for grant in entry.grants]
        if not before or None in after or any(key in grant.without for grant in written):
            continue
        if lost := before.difference(*after):
            text = (
                f"the {key} [{', '.join(sorted(lost))}] lose this, although {pattern} allows them. "
                f"Add them here or, if that is meant, write `without: [{key}]`"
            )
            yield Finding("warning", entry.where, f"{entry.key}: {text}")
        other = {"groups": "users", "users": "groups"}.get(key)
        if other and all(
            other in grant.written and key not in grant.written | grant.without for grant in written
        ):
            text = (
                f"the {key} [{', '.join(sorted(before))}] of {pattern} lose this unless they also "
                f"fit `{other}`. If both are meant, repeat `{key}` here; "
                f"if either will do, write a grant for each, and `without: [{key}]` in this one"
            )
            yield Finding("warning", entry.where, f"{entry.key}: {text}")
