"""Keeps copies of the `tools.lock` in force, so that losing the file does not switch pinning off.

The copy in `data_dir` serves a restart. The one on Redis serves a new replica with an empty `data_dir`.
"""

import asyncio
import logging
import math
import os
import time
from pathlib import Path

from gateway.base.sealing import Sealer
from gateway.cluster.store import Store, StoreDown
from gateway.cluster.tables import SealedTable
from gateway.config.reader import ConfigError
from gateway.policy.live_config import LiveConfig
from gateway.policy.lock import LOCK_NAME, Lock, keep_lock, kept_lock_path, parse_lock

RENEW_SECONDS = 3600
"""How soon the copy is put back if someone has deleted it from Redis."""

log = logging.getLogger(__name__)


class LockCopies:
    """Each method does nothing once its work is done, and otherwise tries again, so call it at each poll."""

    def __init__(self, config: LiveConfig, store: Store, sealer: Sealer) -> None:
        self._config = config
        self._store = store
        table = store.table("pins")
        self._redis = SealedTable(table, sealer, "pins") if table else None
        self._asked = False
        self._kept: Lock | None = None
        self._shared: tuple[Lock, str] | None = None
        self._renew_at = math.inf
        self._problem = ""

    async def fetch(self) -> Lock | None:
        """Returns the copy on Redis, once, to a replica that has neither the file nor pins of its own."""
        policies = self._config.policies
        if self._redis is None or self._asked or policies.has_lock_file or policies.lock:
            return None
        try:
            content = (await self._redis.get_many([LOCK_NAME])).get(LOCK_NAME)
        except StoreDown:
            return None
        self._asked = True
        try:
            lock = None if content is None else parse_lock(content, Path("Redis"))
        except ConfigError as error:
            log.error("%s; all tools are withheld until you run `mcp-gateway pin`", error)
            return Lock(version=2, backends={})
        return lock if lock and lock.pinning else None

    async def update(self) -> None:
        if lock := self._config.policies.last_lock:
            await self._keep(lock)
            await self._share(lock)

    async def _keep(self, lock: Lock) -> None:
        settings = self._config.settings
        if lock is self._kept and os.path.exists(kept_lock_path(settings)):
            return
        try:
            await asyncio.to_thread(keep_lock, settings, lock)
        except ConfigError as error:
            if str(error) != self._problem:
                log.error(
                    "%s; no spare copy of the pins is kept, so a restart without %s would end pinning. "
                    "Make `data_dir` writable",
                    error,
                    LOCK_NAME,
                )
            self._problem = str(error)
        else:
            self._kept, self._problem = lock, ""

    async def _share(self, lock: Lock) -> None:
        # The epoch changes when Redis may have lost data.
        state = (lock, self._store.epoch)
        if self._redis is None or (state == self._shared and time.monotonic() < self._renew_at):
            return
        try:
            # A copy from `data_dir` may be older than the one on Redis.
            if self._config.policies.has_lock_file or not await self._redis.get_many([LOCK_NAME]):
                await self._redis.put_many({LOCK_NAME: lock.encoded()})
        except StoreDown:
            return
        self._shared, self._renew_at = state, time.monotonic() + RENEW_SECONDS
