"""Reloads the config and policy files when they change. Each bad part keeps its last good version."""

import asyncio
import logging
from pathlib import Path
from typing import NamedTuple

from gateway.app.assembly import Gateway
from gateway.app.lock_copies import LockCopies
from gateway.app.watching import Debouncer, FileReader, Snapshot, secret_files
from gateway.base.files import Unreadable, is_temporary
from gateway.config.changes import read_changes
from gateway.config.reader import ConfigError
from gateway.config.settings import Settings
from gateway.ops.operator import Operator
from gateway.policy.live_config import RELOADED_KEYS
from gateway.policy.lock import Lock
from gateway.policy.policies import Policies
from gateway.telemetry.metrics import RELOAD_FAILED, RELOADS

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25


def fingerprint(settings: Settings) -> Snapshot:
    """Returns the content of the files that a load reads."""
    return FileReader().snapshot(settings, secret_files())


class _Loaded(NamedTuple):
    """The result of reading the files: their valid parts, and an error for each other part."""

    settings: Settings
    policies: Policies
    problems: list[ConfigError]


class Reloader:
    """Watches the files of a running gateway, and applies each change. It reads them in a thread."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._config = gateway.config
        self._loaded = gateway.administration.loaded_files
        self.requested = False
        self._reader = FileReader()
        self._watched = self._config.settings
        self._files = Debouncer({})
        self._secrets: set[Path] = set()
        self._copies = LockCopies(gateway.config, gateway.store, gateway.sealer)
        self._shared_lock: Lock | None = None
        """The pins from Redis, until they are in force."""
        self._started = False
        self._retry = False
        self._problems: list[str] = []
        self._unstable: set[Path] = set()

    def request(self) -> None:
        """Makes the next poll reload, whether or not the files have changed or are still changing."""
        self.requested = True

    async def start(self, loaded: Snapshot) -> None:
        """Call it before serving. `loaded` is the fingerprint from before the policies in force were read."""
        if self._started:
            return
        self._started, self._files = True, Debouncer(loaded)
        self._loaded.update(self._config.settings, loaded)
        await asyncio.to_thread(self._watch_new_secrets)
        # The config was read before the fingerprint was taken, and may have changed in between.
        settings, problems = await asyncio.to_thread(self._read_settings)
        self._retry = settings != self._config.settings or bool(problems)
        if missing := self._config.policies.missing_lock:
            self._report([str(missing)])
        await self._update_lock_copies()

    async def follow(self, loaded: Snapshot) -> None:
        """Polls for ever. If it raises, calling it again goes on from where it was."""
        await self.start(loaded)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            requested, self.requested = self.requested, False
            try:
                changed = await asyncio.to_thread(self._poll, requested)
            except Exception:
                self.requested = self.requested or requested
                RELOAD_FAILED.set(1)
                raise
            if changed or self._retry:
                await self._reload("SIGHUP" if requested else "files", is_retry=not changed)
            self._report_unstable()
            await self._update_lock_copies()

    def _poll(self, requested: bool) -> bool:
        if requested:
            self._reader = FileReader()  # Its cache could be what hides a change.
            self._files.accept(self._snapshot())
            return True
        return self._files.observe(self._snapshot())

    async def _update_lock_copies(self) -> None:
        if lock := await self._copies.fetch():
            self._shared_lock = lock
            await self._reload("Redis")
        await self._copies.update()

    async def _reload(self, cause: str, is_retry: bool = False) -> None:
        """`cause` stands for the operator in the audit line: a gateway cannot see who has edited a file."""
        had_policy = set(self._config.policies.by_backend)
        try:
            loaded = await asyncio.to_thread(self._load)
            errors: list[Exception] = [*loaded.problems, *await self._apply(loaded)]
            self._shared_lock = None
        except Exception as error:
            errors = [error]
        self._retry = any(map(is_temporary, errors))
        problems = [_described(error) for error in errors]
        if is_retry and problems and problems == self._problems:
            return
        for unexpected in (error for error in errors if not isinstance(error, ConfigError)):
            log.error(
                "a reload failed unexpectedly, which is a bug; the last good files stay in force",
                exc_info=unexpected,
            )
        self._report(problems)
        RELOADS.labels("failed" if problems else "ok").inc()
        caveat = "; each part named above keeps its last good version" if problems else ""
        log.info("reloaded the config and policies%s", caveat)
        changed = ", ".join(self._loaded.update(self._config.settings, self._files.settled)) or "none"
        detail = f"reloaded; changed files: {changed}; parts that are not in force: {len(problems)}"
        self._gateway.operations.actions.record(Operator(cause), "reload", detail)
        policies = self._config.policies.by_backend
        for name in self._config.settings.backends:
            if name in had_policy and name not in policies:
                log.warning(
                    "no policy file is for %r any longer, so it allows nothing; restore the file unless "
                    "that was meant",
                    name,
                )

    async def _apply(self, loaded: _Loaded) -> list[Exception]:
        """If the gateway refuses the new config, the policies are still applied, under the old one."""
        try:
            self._gateway.reload(loaded.settings, loaded.policies)
        except Exception as error:
            settings = self._config.settings
            policies, _ = await asyncio.to_thread(self._read_policies, settings)
            self._gateway.reload(settings, policies)
            return [error]
        return []

    def _load(self) -> _Loaded:
        while True:
            settings, config_problems = self._read_settings()
            policies, policy_problems = self._read_policies(settings)
            # A secret that was not yet watched could have changed unnoticed since it was read.
            if not self._watch_new_secrets():
                return _Loaded(settings, policies, config_problems + policy_problems)

    def _read_settings(self) -> tuple[Settings, list[ConfigError]]:
        current = self._config.settings
        content = self._files.settled.get(current.file, Unreadable("No such file or directory"))
        return read_changes(content, current, RELOADED_KEYS)

    def _read_policies(self, settings: Settings) -> tuple[Policies, list[ConfigError]]:
        if settings.policies != self._watched.policies:
            self._watched = settings
            seen = self._snapshot()
            self._files.accept(seen, {*seen, *self._files.settled} - {settings.file})
        earlier = self._config.policies
        last_lock = self._shared_lock or earlier.last_lock
        return Policies.from_files(settings, self._files.settled, earlier, last_lock)

    def _watch_new_secrets(self) -> bool:
        """Returns whether a load has met any `${file:...}` for the first time."""
        new = secret_files() - self._secrets
        if new:
            self._secrets |= new
            self._files.accept(self._snapshot(), new)
        return bool(new)

    def _snapshot(self) -> Snapshot:
        return self._reader.snapshot(self._watched, self._secrets)

    def _report(self, problems: list[str]) -> None:
        for problem in problems:
            log.error("not reloaded: %s", problem)
        self._problems = self._loaded.problems = problems
        RELOAD_FAILED.set(bool(problems or self._unstable))

    def _report_unstable(self) -> None:
        unstable = self._files.unstable
        for path in sorted(unstable - self._unstable):
            log.warning("%s keeps changing, so it is not reloaded; send SIGHUP to load it as it is", path)
        self._unstable = unstable
        RELOAD_FAILED.set(bool(self._problems or unstable))


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, ConfigError) else repr(error)
