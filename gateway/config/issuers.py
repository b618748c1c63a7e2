"""The `issuers` section."""

from gateway.config.reader import Section
from gateway.config.urls import SecureUrl


class IssuerSettings(Section, frozen=True, kw_only=True):
    issuer: SecureUrl


def check_issuers(issuers: tuple[IssuerSettings, ...]) -> None:
    """What must hold between issuers."""
    if not issuers:
        raise ValueError("name at least one issuer: authentication cannot be switched off")
