"""HTTPS on the port that clients reach."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable

from gateway.base.files import read_content
from gateway.base.tasks import spawn, supervise
from gateway.config.listener import ListenerTls
from gateway.config.reader import ConfigError
from gateway.telemetry.metrics import CONNECTIONS_CUT
from gateway.web.connection import HttpConnection

log = logging.getLogger(__name__)

POLL_SECONDS = 1
ACCEPT_RETRY_SECONDS = 0.1
FLUSH_SECONDS = 600
"""How long a closed connection has to deliver the rest of its response to a client that keeps reading."""


class Certificate:
    """The certificate and key in force. Raises ConfigError if the files cannot be used."""

    def __init__(self, files: ListenerTls) -> None:
        self._files = files
        self._tried = self._read()
        self.context = self._load()

    def _read(self) -> object:
        return read_content(self._files.cert), read_content(self._files.key)

    def _load(self) -> ssl.SSLContext:
        cert, key = self._files.cert, self._files.key
        for path in (cert, key):
            try:
                path.open("rb").close()  # OpenSSL would not say which of the two it cannot read.
            except OSError as error:
                raise ConfigError(path, f"cannot be read for `tls`: {error.strerror}") from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(cert, key, password="")  # With None, it would ask on the terminal.
        except OSError as error:
            advice = "Both must be PEM files that belong together, and the key must have no passphrase"
            raise ConfigError(cert, f"cannot be used for `tls` with {key}. {advice}. ({error})") from None
        return context

    async def follow_files(self) -> None:
        """New connections get the new certificate. Open ones go on undisturbed."""
        previous = self._tried
        while True:
            await asyncio.sleep(POLL_SECONDS)
            content = await asyncio.to_thread(self._read)
            # A chain that is half written would load too, so the files must have stopped changing.
            if content == previous and content != self._tried:
                self._tried = content
                try:
                    self.context = await asyncio.to_thread(self._load)
                except ConfigError as error:
                    log.error(
                        "the new certificate cannot be used, so the previous certificate stays in force: %s",
                        error,
                    )
                else:
                    log.info("the certificate in %s is now in force", self._files.cert)
            previous = content


class TlsListener:
    """Accepts connections, and hands each to an `HttpConnection` once its handshake is done.

    The event loop's own listener would allow any number of unfinished handshakes, each holding a descriptor.
    """

    def __init__(
        self,
        listening: socket.socket,
        certificate: Certificate,
        new_connection: Callable[[], HttpConnection],
        timeout: float,
        max_handshakes: int,
    ) -> None:
        self._listening = listening
        self._certificate = certificate
        self._new_connection = new_connection
        self._timeout = timeout
        self._max_handshakes = max_handshakes
        self._handshakes: dict[socket.socket, asyncio.Task[None]] = {}
        """The oldest comes first."""
        listening.setblocking(False)
        self._accepting = supervise("tls_listener", self._accept)
        self._following = supervise("tls_certificate", certificate.follow_files)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, _ = await loop.sock_accept(self._listening)
            except ConnectionError:
                continue
            except OSError as error:
                log.warning("a connection cannot be accepted: %s", error.strerror)
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            if len(self._handshakes) >= self._max_handshakes:
                self._handshakes.pop(next(iter(self._handshakes))).cancel()
                CONNECTIONS_CUT.labels("capacity").inc()
            self._handshakes[accepted] = spawn(self._shake_hands(accepted))

    async def _shake_hands(self, accepted: socket.socket) -> None:
        connection = self._new_connection()
        connection.tls_socket = accepted
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=self._certificate.context,
                ssl_handshake_timeout=self._timeout,
                ssl_shutdown_timeout=FLUSH_SECONDS,
            )
        except OSError:
            CONNECTIONS_CUT.labels("handshake").inc()
        finally:
            self._handshakes.pop(accepted, None)

    def close(self) -> None:
        for task in (self._following, self._accepting, *self._handshakes.values()):
            task.cancel()
        # The event loop must have stopped watching the socket before it is closed.
        self._accepting.add_done_callback(lambda task: self._listening.close())

    async def wait_closed(self) -> None:
        await asyncio.wait([self._accepting])
