"""Takes up changed config and policy files, or keeps the last good ones."""

import asyncio
import logging
import os
from contextlib import suppress

from gateway.config.reader import ConfigError
from gateway.config.settings import Settings, load_settings
from gateway.pipeline.pipeline import Pipeline
from gateway.pipeline.runtime import RELOADED_KEYS
from gateway.policy.policies import Policies
from gateway.telemetry.metrics import RELOAD_FAILED, RELOADS

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25


def fingerprint(settings: Settings) -> object:
    """Polled, and through links: that sees Kubernetes swap a folder, and mounts that send no events."""
    marks = []
    with suppress(OSError):
        for path in (
            settings.file,
            *sorted(settings.policies.iterdir() if settings.policies.is_dir() else ()),
        ):
            with suppress(OSError):
                status = os.stat(path)
                marks.append((path, status.st_ino, status.st_size, status.st_ctime_ns))
    return marks


class Reloader:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._runtime = pipeline.runtime
        self.requested = False

    def request(self) -> None:
        self.requested = True

    async def follow(self, loaded: object) -> None:
        """`loaded` is the fingerprint from before the files in force were read."""
        seen = loaded
        while True:
            await asyncio.sleep(POLL_SECONDS)
            earlier, seen = seen, fingerprint(self._runtime.settings)
            # A file that is still being written may be valid and say something else.
            if seen == earlier and (seen != loaded or self.requested):
                self.requested, loaded = False, seen
                await self._reload(seen)

    async def _reload(self, seen: object) -> None:
        runtime = self._runtime
        try:
            settings = await asyncio.to_thread(load_settings, runtime.settings.file)
            policies = await asyncio.to_thread(Policies.load, settings)
            if fingerprint(runtime.settings) != seen:
                return
            runtime.apply(settings, policies)
        except ConfigError as error:
            log.error("not reloaded, so the last good version stays in force: %s", error)
            RELOADS.labels("failed").inc()
            RELOAD_FAILED.set(1)
            return
        self._pipeline.reloaded()
        RELOADS.labels("ok").inc()
        RELOAD_FAILED.set(0)
        log.info("reloaded the config and policies")
        for key in settings.__struct_fields__:
            if key not in RELOADED_KEYS and getattr(settings, key) != getattr(runtime.settings, key):
                log.warning("`%s` has changed, which takes a restart", key)
