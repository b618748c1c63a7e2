"""Makes the store and the sealer that the settings ask for."""

import functools
import logging
import secrets
from pathlib import Path

from gateway.base.files import read_or_create
from gateway.base.sealing import Sealer
from gateway.cluster.memory import MemoryStore
from gateway.cluster.store import Store
from gateway.config.reader import ConfigError
from gateway.config.redis import RedisSettings
from gateway.config.settings import MIN_SECRET_LENGTH, Settings

log = logging.getLogger(__name__)


def make_sealer(settings: Settings) -> Sealer:
    return Sealer(secrets_of(settings))


def secrets_of(settings: Settings) -> tuple[str, ...]:
    """Returns those of the config, or else the one in `data_dir`, which is made if it is missing."""
    return settings.secret or (_stored_secret(settings.data_dir / "secret"),)


@functools.cache
def _stored_secret(path: Path) -> str:
    """Read once, so that all parts of a running gateway keep one secret even if the file is deleted."""

    def generate() -> bytes:
        if path.with_name("accounts.sqlite").exists():
            log.error(
                "%s is missing, so a new secret is made, and users must connect their accounts again; to "
                "avoid that, restore the file and restart",
                path,
            )
        return secrets.token_urlsafe(32).encode()

    try:
        secret = read_or_create(path, generate).decode().strip()
    except OSError as error:
        raise ConfigError(path, f"cannot be read or made: {error.strerror}") from None
    except UnicodeDecodeError:
        secret = ""
    # With an emptied file as the key, anyone could forge what the gateway seals.
    if len(secret) < MIN_SECRET_LENGTH:
        raise ConfigError(
            path,
            f"is damaged: it must hold {MIN_SECRET_LENGTH} characters or more. Restore it, or delete it "
            "to have a new one made; users must then connect their accounts again",
        )
    return secret


async def open_store(settings: Settings) -> Store:
    """Succeeds while Redis is down too: the store keeps trying."""
    if settings.redis is None:
        return MemoryStore()
    from gateway.cluster.redis.store import RedisStore  # Its library is slow to import.

    section = settings.redis
    if not isinstance(section, RedisSettings):
        section = RedisSettings(url=section)
    store = RedisStore(section, make_sealer(settings))
    await store.start()
    return store
