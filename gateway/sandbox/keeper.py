"""Starts `keeper.sh`, which starts `confine.py`, which becomes the child.

Neither step runs in a fork of the gateway, where its other threads could have left locks held.
"""

import asyncio
import marshal
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gateway.config.sandbox import SandboxSettings
from gateway.sandbox import confine
from gateway.sandbox.file_rules import FileRules
from gateway.sandbox.limits import hard_memory_limit
from gateway.sandbox.network.rules import NetworkRules
from gateway.sandbox.seccomp import SHARED_MEMORY, call_filter
from gateway.sandbox.syscalls import NUMBERS

_HERE = Path(__file__).parent
_PYTHON = (sys.executable, "-I", "-S")
_KEEPER_PATH = "/bin:/usr/bin:/run/current-system/sw/bin"  # The last is for NixOS.
# Sets PR_SET_CHILD_SUBREAPER and PR_SET_PDEATHSIG, then runs the keeper. A shell cannot set them itself.
_ADOPT = "import ctypes,os,sys;p=ctypes.CDLL(None).prctl;p(36,1);p(1,15);os.execv(sys.argv[1],sys.argv[1:])"
# The kernel signals a keeper when the thread that started it ends, so that thread has to last.
_spawner = ThreadPoolExecutor(1, "spawner")


@dataclass(frozen=True, kw_only=True)
class Confinement:
    """What one child may use."""

    files: FileRules
    network: NetworkRules
    udp_descriptors: list[range]


class StartReport(NamedTuple):
    """The answer of `confine.py`."""

    pid: int
    """0 if the process ended before it could say."""
    listener: int | None
    """The descriptor of its filter's listener, which the receiver must close."""
    problem: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that is needed to start one child."""

    backend: str
    argv: list[str]
    env: dict[str, str]
    cwd: Path
    folder: Path
    """Its temporary folder, which is removed when it has ended."""
    confinement: Confinement | None
    """None for a child that is not confined."""
    sandbox: SandboxSettings
    lock: BinaryIO | None = None
    """The lock on its `{data}`, which the keeper inherits and the child does not."""


async def start_keeper(
    plan: Plan, channel: socket.socket, reports: int, mailbox: int
) -> "subprocess.Popen[bytes]":
    """The keeper holds on to `mailbox`, a socket, in case it has to run `standby.py`."""
    arguments = (str(plan.folder), str(mailbox) if plan.confinement else "")
    adopt = (*_PYTHON, "-c", _ADOPT) if sys.platform == "linux" else ()
    command = [*adopt, "/bin/sh", str(_HERE / "keeper.sh"), *arguments, *_PYTHON, confine.__file__]
    env = {"PATH": _KEEPER_PATH, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}

    def start() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command,
            stdin=channel.fileno(),
            stdout=reports,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=env,
            start_new_session=True,
            pass_fds=[mailbox, plan.lock.fileno()] if plan.lock else [mailbox],
        )

    return await asyncio.get_running_loop().run_in_executor(_spawner, start)


async def send_plan(channel: socket.socket, plan: Plan, keeper: int, mailbox: int) -> StartReport:
    """Sends the plan to `confine.py`. Returns its answer, which is complete once the command runs."""
    await asyncio.get_running_loop().sock_sendall(channel, _encode_plan(plan, keeper, mailbox))
    channel.shutdown(socket.SHUT_WR)
    answer, listener = b"", None
    while True:
        await _readable(channel)
        received, attached, _, _ = channel.recvmsg(4096, socket.CMSG_SPACE(4))
        if attached and attached[0][2]:
            (listener,) = struct.unpack("i", attached[0][2])
            os.set_inheritable(listener, False)
        if not received:
            break
        answer += received
    # The NUL is the byte that carried the listener.
    pid, _, problem = answer.replace(b"\0", b"").decode().partition("\n")
    return StartReport(int(pid or 0), listener, problem)


async def _readable(channel: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(channel.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(channel.fileno())


def _encode_plan(plan: Plan, keeper: int, mailbox: int) -> bytes:
    """Arguments and environment are sent over a socket, since anyone can read a command line."""
    landlock = seccomp = None
    if plan.confinement:
        version, files = confine.landlock_version(), plan.confinement.files
        landlock = (version, [(os.fsencode(path), rights) for path, rights in files.rights.items()])
        code = call_filter(
            version,
            plan.confinement.udp_descriptors,
            parent=keeper,
            folder_opens=bool(files.listable),
            all_opens=files.hides_processes,
            shares_memory=files.may_write(SHARED_MEMORY),
        )
        seccomp = (NUMBERS["seccomp"], code)
    return marshal.dumps(
        {
            "argv": [os.fsencode(word) for word in plan.argv],
            "env": {os.fsencode(name): os.fsencode(value) for name, value in plan.env.items()},
            "cwd": bytes(plan.cwd),
            "landlock": landlock,
            "seccomp": seccomp,
            "mailbox": mailbox,
            "lock": plan.lock.fileno() if plan.lock else None,
            "memory": hard_memory_limit(plan.sandbox),
        }
    )
