"""Newline-delimited JSON-RPC over a child's standard streams."""

from gateway.backends.call import Call
from gateway.backends.transports.error_log import ErrorLog
from gateway.backends.transports.interface import (
    Receiver,
    backend_lost,
    cancellation,
)
from gateway.backends.transports.lines import LineReader
from gateway.backends.transports.sandbox_notices import ExplainingReplyReader
from gateway.protocol.errors import Failure
from gateway.protocol.messages import Json, encode_lines
from gateway.sandbox.launcher import Launcher
from gateway.sandbox.limits import Usage
from gateway.sandbox.process import Child
from gateway.workers.in_flight import BytesInFlight, Owner

MAX_UNSENT = 64 * 2**20


class Stdio:
    """The transport to one child process."""

    has_call_streams = False
    has_session = True

    def __init__(
        self,
        launcher: Launcher,
        call: Call,
        max_size: int,
        in_flight: BytesInFlight,
        stderr: ErrorLog,
        scratch: bool,
    ) -> None:
        self._scratch = scratch
        self.credentials: dict[str, str] = {}
        self._launcher = launcher
        self._call = call
        self._last_caller = call.caller
        self._max_size = max_size
        self._in_flight = in_flight
        self._stderr = stderr
        self._child: Child | None = None

    async def open(self, receiver: Receiver) -> None:
        key = self._call.instance_key
        # A child that all tenants share has room of its own, which no other backend's child can take.
        owner = Owner(key.tenant or f"shared/{id(self)}", key.user)
        replies = ExplainingReplyReader(receiver, self._in_flight, owner)
        lines = LineReader(receiver, replies, self._max_size)

        def on_exit(status: int) -> None:
            failure = backend_lost(f"the child exited with status {status}")
            lines.after_backlog(lambda: receiver.closed(failure))

        self._child = await self._launcher.start(
            self._call.caller,
            user_secrets=self._call.credentials,
            scratch=self._scratch,
            on_stdout=lines.feed,
            on_stderr=self._stderr.feed,
            on_exit=on_exit,
            redact=self._stderr.redact,
        )
        lines.set_reading = self._child.set_reading_output
        replies.denials = self._child.denials
        replies.is_shared = not self._launcher.backend.one_user

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    def usage(self) -> Usage | None:
        return self._child.usage() if self._child else None

    def request(self, message: Json, call: Call, headers: dict[str, str]) -> None:
        assert self._child
        if self._child.unsent() > MAX_UNSENT:
            raise Failure("backend_busy", "The backend is not reading its input. Try again later.")
        if call.caller is not self._last_caller:
            self._last_caller = call.caller
            self._child.serve(call.caller)
        self._child.write(encode_lines((message,)))

    def send_one_way(self, message: Json) -> None:
        if self._child and self._child.unsent() <= MAX_UNSENT:
            self._child.write(encode_lines((message,)))

    def cancel(self, request_id: int) -> None:
        self.send_one_way(cancellation(request_id))

    async def begin_session(self, version: str) -> None:
        """Does nothing, since the process is the session."""

    async def close(self) -> None:
        if self._child:
            await self._child.stop()
