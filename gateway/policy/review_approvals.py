"""Finds the uses of `checks`, `approve` and `confirm: browser` that the config cannot serve."""

from collections.abc import Iterable, Iterator

from gateway.config.reader import ConfigError, Where, nearest
from gateway.config.settings import Settings
from gateway.policy.decision import Grant
from gateway.policy.document import Document


def require_known_checks(document: Document, settings: Settings) -> None:
    """Raises ConfigError if a grant or a test names a check that the config does not have."""
    uses: list[tuple[Where, Iterable[str]]] = [
        (grant.where, grant.checks) for grant in _written_grants(document)
    ]
    uses += [(case.where, case.checks) for case in document.tests]
    for where, names in uses:
        for name in names:
            if name not in settings.checks:
                hint = nearest(name, settings.checks) if settings.checks else ""
                raise ConfigError(where, f"checks: the config's `checks` has no {name!r}{hint}")


def needs_of_sign_in(document: Document, settings: Settings) -> Iterator[tuple[Where, str]]:
    """Yields a warning for each grant that needs a browser, if nobody can sign in with one."""
    if settings.has_login:
        return
    for grant in _written_grants(document):
        if grant.confirm == "browser":
            yield (
                grant.where,
                (
                    "`confirm: browser` refuses every call, since no issuer has `login`; add that, or write "
                    "`confirm: true`"
                ),
            )
        if grant.approve:
            yield (
                grant.where,
                "no issuer has `login`, so only `mcp-gateway approvals` can approve these calls",
            )


def _written_grants(document: Document) -> Iterator[Grant]:
    verdicts = (*document.tools.values(), *document.prompts.values(), *document.resources.values())
    for verdict in (document.defaults, *verdicts):
        items = [item.value for item in verdict] if isinstance(verdict, tuple) else [verdict]
        yield from (item for item in items if isinstance(item, Grant))
