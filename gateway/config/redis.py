"""The `redis` section."""

import re
from typing import Self
from urllib.parse import urlsplit

from gateway.config.backends import TlsSettings
from gateway.config.reader import KeyProblem, Section
from gateway.config.units import Address


class RedisUrl(str):
    """A redis:// or rediss:// URL."""

    @classmethod
    def parse(cls, text: str) -> Self:
        # The text stays out of the message: it holds a password.
        problem = ValueError("must be redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS")
        try:
            parts = urlsplit(text)
            valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        except ValueError:
            raise problem from None
        if not valid or parts.query or parts.fragment or not re.fullmatch(r"(/[0-9]*)?", parts.path):
            raise problem
        return cls(text)


class RedisSettings(Section, frozen=True, kw_only=True):
    """The Redis through which replicas share their state."""

    url: RedisUrl
    """The server's redis:// or rediss:// URL. With `sentinels`, its host is the name of the master."""
    sentinels: tuple[Address, ...] = ()
    """The host and port of each Redis Sentinel."""
    sentinel_password: str | None = None
    """The password of the sentinels."""
    tls: TlsSettings | None = None
    """The certificates for a rediss:// URL."""
    prefix: str = "mcp-gateway"
    """The prefix of every Redis key. Deployments that share a database each need their own."""

    def __post_init__(self) -> None:
        if self.tls and not self.url.startswith("rediss:"):
            raise KeyProblem("tls", "needs a rediss:// URL; change the URL, or remove `tls`")
