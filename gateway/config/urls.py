"""URLs and origins in a config."""

import ipaddress
import re
from typing import Self
from urllib.parse import urlsplit

DEFAULT_PORTS = {"http": "80", "https": "443", "ws": "80", "wss": "443"}
HOST_LABEL = re.compile(r"[a-z0-9-]+")
"""A claim must match this to be part of a host name. Otherwise it could name another tenant's host."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def looks_like_sse(url: str) -> bool:
    """Returns whether the URL has the path that servers of the old HTTP+SSE transport use."""
    return url.partition("?")[0].rstrip("/").endswith("/sse")


def origin_of(url: str) -> str:
    """Returns a URL's origin, as a browser would send it."""
    parts = urlsplit(url)
    host = parts.netloc.lower().removesuffix(f":{DEFAULT_PORTS.get(parts.scheme)}")
    return f"{parts.scheme}://{host}"


class SecureUrl(str):
    """An https URL, or http on loopback. It is kept as typed, since OAuth compares URLs as text."""

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = urlsplit(text)
        if not parts.hostname or parts.port == 0 or not re.fullmatch(r"[!#-\[\]-~]+", text):
            raise ValueError(f"{text!r} is not a URL, such as https://mcp.example.com/mcp")
        if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(parts.hostname)):
            raise ValueError(
                f"{text!r} must be https, or http on loopback (localhost or 127.0.0.1), since tokens travel "
                "over it"
            )
        if parts.fragment or "@" in parts.netloc:
            raise ValueError(
                "this URL may hold no fragment and no user name; remove the # and what follows it, or the "
                "@ and what comes before it"
            )
        return cls(text)


class ServiceUrl(str):
    """An http or https URL to which the gateway posts. It may hold a secret, so no error quotes it."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(text)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url or not re.fullmatch(r"[!-~]+", text):
            raise ValueError("must be a URL that starts with https:// or http://, with no spaces")
        return cls(text)


class Origin(str):
    """A browser origin, in the form in which browsers send it."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*://[A-Za-z0-9._:\[\]-]+/?", text):
            raise ValueError(f"{text!r} is not an origin, such as https://app.example.com: no path, no *")
        return cls(origin_of(text))
