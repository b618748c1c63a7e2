"""Makes the transport that a backend's settings call for."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gateway.backends.call import Call
from gateway.backends.descriptors import Descriptors
from gateway.backends.transports.error_log import ErrorLog
from gateway.backends.transports.interface import Transport
from gateway.backends.transports.stdio import Stdio
from gateway.base.principal import Principal
from gateway.config.settings import Settings
from gateway.sandbox.launcher import Launcher
from gateway.sandbox.locks import FolderLock
from gateway.workers.in_flight import BytesInFlight

if TYPE_CHECKING:
    from gateway.backends.transports.http_client import HttpClient


class TransportFactory:
    """Makes the transports of one backend, and holds the launcher or HTTP client that they share."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        redact: Callable[[Principal], Callable[[str], str]],
        descriptors: Descriptors,
        in_flight: BytesInFlight,
    ) -> None:
        self._name = name
        self._settings = settings.backends[name]
        self._max_size = settings.server.message_size
        self._redact = redact
        self._descriptors = descriptors
        self._in_flight = in_flight
        self._client: HttpClient | None = None
        self.lists_only = False
        """Set by commands that only read lists. They use an empty folder if the real `{data}` is in use."""
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Takes up a reloaded config, which may name more files that a new child must not see."""
        self._launcher = Launcher(self._name, settings) if self._settings.command else None

    def must_confine_more_under(self, settings: Settings) -> bool:
        """A running child's sandbox cannot be tightened, so such a config needs new children."""
        return self._launcher is not None and self._launcher.must_hide_more_under(settings)

    def lock_of(self, call: Call) -> FolderLock | None:
        """Returns the lock on the `{data}` of the call's instance, or None if it gets no lasting folder."""
        if self._launcher is None or call.instance_key.is_spare:
            return None
        lock = self._launcher.lock_of(call.caller)
        if lock and self.lists_only and lock.is_taken():
            return None
        return lock

    def transport(self, call: Call) -> Transport:
        if self._launcher:
            stderr = ErrorLog(self._name, self._redact(call.caller))
            scratch = self.lock_of(call) is None
            return Stdio(self._launcher, call, self._max_size, self._in_flight, stderr, scratch)
        # Imported here: the HTTP library is a third of the start-up time, which stdio backends need not pay.
        from gateway.backends.transports import http_client, http_sse, streamable

        self._client = self._client or http_client.HttpClient(
            self._settings, self._max_size, self._descriptors
        )
        kind = http_sse.HttpWithSse if self._settings.type == "sse" else streamable.StreamableHttp
        return kind(self._client, self._settings, call, self._in_flight)

    async def close(self) -> None:
        if self._client:
            await self._client.close()
