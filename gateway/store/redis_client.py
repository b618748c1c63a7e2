"""A client for a standalone Redis, or for the master that Sentinel names."""

from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.config.redis import RedisSettings


def connect(settings: RedisSettings, timeout: float) -> Redis:
    """With no retries, which could run a script twice. The caller times its commands."""
    url = urlsplit(settings.url)
    common: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),
        "socket_connect_timeout": timeout,
        "protocol": 2,
    }
    if url.scheme == "rediss":
        tls = settings.tls
        files = {"ssl_ca_certs": tls.ca, "ssl_certfile": tls.cert, "ssl_keyfile": tls.key} if tls else {}
        common |= {"ssl": True, "ssl_check_hostname": True} | {
            key: str(path) for key, path in files.items() if path
        }
    own: dict[str, Any] = common | {
        "username": unquote(url.username or "") or None,
        "password": unquote(url.password or "") or None,
        "db": int(url.path.strip("/") or 0),
        "socket_timeout": None,
    }
    if not settings.sentinels:
        return Redis(host=url.hostname or "", port=url.port or 6379, **own)
    # A dead sentinel must leave time to ask the next.
    asking = {
        "password": settings.sentinel_password,
        "socket_timeout": timeout / 4,
        "socket_connect_timeout": timeout / 4,
    }
    addresses = [(address.host, address.port) for address in settings.sentinels]
    sentinel = Sentinel(addresses, sentinel_kwargs=common | asking)
    master: Redis = sentinel.master_for(url.netloc.rpartition("@")[2].partition(":")[0], **own)
    return master
