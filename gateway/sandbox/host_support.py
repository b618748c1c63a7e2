"""What this host cannot confine."""

import functools
import os
import re
import sys
from pathlib import Path

from gateway.config.settings import Settings
from gateway.sandbox import confine, syscalls
from gateway.sandbox.network import socket_table
from gateway.sandbox.plans import is_confined, runs_containers

_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_OLDEST_LINUX = (5, 14)
"""The first where a supervisor can hand over a descriptor and answer in one step."""


def obstacle() -> str | None:
    """Says why this host cannot confine a child, and what to change. Returns None if it can."""
    if sys.platform != "linux":
        return f"the sandbox needs Linux, and this is {sys.platform}"
    if not confine.landlock_version():
        return "this kernel has no Landlock (add `landlock` to its `lsm=` option, or allow its system calls)"
    return _obstacle_to_supervising()


@functools.cache
def _obstacle_to_supervising() -> str | None:
    if not syscalls.IS_KNOWN_MACHINE:
        return "the sandbox needs an x86-64 or ARM64 processor"
    if tuple(map(int, re.findall(r"[0-9]+", os.uname().release)[:2])) < _OLDEST_LINUX:
        return "the sandbox needs Linux 5.14 or later"
    if os.path.exists(_PTRACE_SCOPE) and int(_PTRACE_SCOPE.read_text()) > 1:
        return "the gateway may not read its children's memory (set kernel.yama.ptrace_scope to 1)"
    if not os.path.exists("/proc/thread-self/children"):
        return "/proc does not list a process's children (the kernel needs CONFIG_PROC_CHILDREN)"
    if not socket_table.is_available():
        return "the kernel's table of sockets cannot be read (load the tcp_diag module, and allow AF_NETLINK)"
    return None


def refusal_to_start() -> str | None:
    """Returns the message for a backend that asks for a sandbox which this host cannot give."""
    if cause := obstacle():
        return f"it cannot be confined: {cause}. To run it unconfined, give it `sandbox: off`"
    return None


def confinement_warning(settings: Settings) -> str | None:
    """Says what is not confined on this host, or will not start, although the config does not opt out."""
    confined = [name for name, backend in settings.backends.items() if is_confined(backend)]
    containers = [
        name for name, each in settings.backends.items() if runs_containers(each) and each.sandbox != "off"
    ]
    problems = []
    if confined and (refusal := refusal_to_start()):
        problems += [f"backend {name} will not be started, as {refusal}" for name in confined]
    if containers:
        problems.append(
            f"only the container engine confines {', '.join(containers)}; `sandbox` has no effect"
        )
    return "; ".join(problems) or None
