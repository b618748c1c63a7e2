"""The store and the sealer that a config calls for."""

import secrets

from gateway.base.files import read_or_create
from gateway.base.sealing import Sealer
from gateway.config.redis import RedisSettings
from gateway.config.settings import Settings
from gateway.store.interface import Store
from gateway.store.memory import MemoryStore


def make_sealer(settings: Settings) -> Sealer:
    def generate() -> bytes:
        return secrets.token_urlsafe(32).encode()

    return Sealer(
        settings.secret or [read_or_create(settings.data_dir / "secret", generate).decode().strip()]
    )


async def open_store(settings: Settings) -> Store:
    """Succeeds while Redis is down too: the store keeps trying."""
    if settings.redis is None:
        return MemoryStore()
    from gateway.store.redis import RedisStore  # Its library is slow to import.

    section = (
        settings.redis if isinstance(settings.redis, RedisSettings) else RedisSettings(url=settings.redis)
    )
    store = RedisStore(section, make_sealer(settings))
    await store.start()
    return store
