"""The `redis` section."""

import re
from typing import Self
from urllib.parse import urlsplit

from gateway.config.backends import TlsSettings
from gateway.config.reader import KeyProblem, Section
from gateway.config.units import Address


class RedisUrl(str):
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
    url: RedisUrl
    """With `sentinels`, its host is the name of the master."""
    sentinels: tuple[Address, ...] = ()
    sentinel_password: str | None = None
    tls: TlsSettings | None = None
    prefix: str = "mcp-gateway"
    """Of every key. Deployments that share a database need one each."""

    def __post_init__(self) -> None:
        if self.tls and not self.url.startswith("rediss:"):
            raise KeyProblem("tls", "needs a rediss:// URL")
