"""Starts the instances of one stdio backend."""

import asyncio
import os
import shutil
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gateway.base.principal import Principal
from gateway.children.folders import data_folder
from gateway.config.settings import Settings
from gateway.protocol.errors import Failure


class Child(asyncio.SubprocessProtocol):
    pid: int

    def __init__(
        self,
        folder: str,
        on_stdout: Callable[[bytes], None],
        on_stderr: Callable[[bytes], None],
        on_exit: Callable[[int], None],
    ) -> None:
        self._folder = folder
        self._outputs = {1: on_stdout, 2: on_stderr}
        self._on_exit = on_exit
        self._exited = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._stdin = transport.get_pipe_transport(0)
        self.pid = transport.get_pid()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._outputs[fd](data)

    def process_exited(self) -> None:
        self._exited.set()
        asyncio.get_running_loop().call_later(0.02, self._on_exit, self._transport.get_returncode())

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def unsent(self) -> int:
        return int(self._stdin.get_write_buffer_size())

    async def stop(self) -> None:
        self._stdin.close()
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), 1)
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)
        await self._exited.wait()
        self._transport.close()
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)


class Launcher:
    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        self._settings = settings
        self._backend = settings.backends[name]  # type: ignore[index]

    async def start(
        self,
        caller: Principal,
        *,
        scratch: bool,
        on_stdout: Callable[[bytes], None],
        on_stderr: Callable[[bytes], None],
        on_exit: Callable[[int], None],
    ) -> Child:
        backend = self._backend
        assert backend.command
        folder = tempfile.mkdtemp(prefix="mcp-")
        data = f"{folder}/data" if scratch else str(data_folder(self._settings, self._name, caller))
        if "data" in backend.names:
            os.makedirs(data, exist_ok=True)
        env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": folder, "TMPDIR": folder}
        env |= {name: value.render(caller, data) for name, value in backend.env.items()}
        try:
            _, child = await asyncio.get_running_loop().subprocess_exec(
                lambda: Child(folder, on_stdout, on_stderr, on_exit),
                backend.command,
                *(argument.render(caller, data) for argument in backend.args),
                env=env,
                cwd=backend.cwd or self._settings.file.parent,
                start_new_session=True,
            )
        except OSError as error:
            raise Failure("backend_down", "The backend could not be started.", detail=str(error)) from None
        return child


def confinement_warning(settings: Settings) -> str | None:
    return "child processes are not confined"
