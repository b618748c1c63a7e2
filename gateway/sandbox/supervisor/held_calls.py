"""Receives the system calls that a child's filter holds, and answers them."""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

from gateway.sandbox.supervisor.standby import CONTINUE, NOTIFICATION, RECEIVE, RESPONSE, SEND
from gateway.sandbox.syscalls import NAMES

AT_FDCWD = -100
MAX_PATH = 4096
MAX_SOCKADDR = 128

# From linux/seccomp.h.
_IS_VALID, _ADD_FD, _SET_FLAGS = 0x40082102, 0x40182103, 0x40082104
_AT_NUMBER, _AND_ANSWER, _WAKE_ON_THIS_CPU = 1, 2, 1
_ADDRESS_MASK = 2**56 - 1  # ARM64 keeps a tag in a pointer's top byte.


def prefer_direct_wakeups(listener: int) -> None:
    """From Linux 6.6, a call and its answer can switch threads without waking another core."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CPU)


class HeldCall:
    """One system call of one thread, which waits until it is answered."""

    def __init__(self, listener: int) -> None:
        """Takes the next call. Raises FileNotFoundError if its thread has just been killed."""
        notification = bytearray(NOTIFICATION.size)
        fcntl.ioctl(listener, RECEIVE, notification)
        self._listener = listener
        self._id, thread, number, *arguments = NOTIFICATION.unpack(notification)
        self._memory: int | None = None
        self.thread: int = thread
        self.name = NAMES[number]
        self.arguments: list[int] = arguments

    def integer(self, index: int) -> int:
        """Returns an argument that is a C `int`."""
        return ctypes.c_int(self.arguments[index]).value

    def is_waiting(self) -> bool:
        try:
            self.require_waiting()
        except OSError:
            return False
        return True

    def require_waiting(self) -> None:
        """Raises OSError if the thread is gone. If it is not, all that was read under its id was its own."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    # Answers. If the thread is gone, there is nobody to tell.

    def succeed(self, result: int = 0) -> None:
        self._answer(result, 0, 0)

    def fail(self, code: int) -> None:
        self._answer(0, -code, 0)

    def proceed(self) -> None:
        """Lets the kernel run the call. Only for a call that is harmless whatever its pointers lead to."""
        self._answer(0, 0, CONTINUE)

    def _answer(self, result: int, error: int, flags: int) -> None:
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._listener, SEND, RESPONSE.pack(self._id, result, error, flags))

    def succeed_with_descriptor(self, ours: int, *, close_on_exec: bool, number: int | None = None) -> int:
        """Gives the child a copy of a descriptor as the call's result, and returns its number there."""
        return self._add_descriptor(ours, close_on_exec, number, _AND_ANSWER)

    def replace_descriptor(self, number: int, ours: int, *, close_on_exec: bool) -> None:
        self._add_descriptor(ours, close_on_exec, number, 0)

    def _add_descriptor(self, ours: int, close_on_exec: bool, number: int | None, flags: int) -> int:
        if number is not None:
            flags |= _AT_NUMBER
        request = struct.pack(
            "QIIII", self._id, flags, ours, number or 0, os.O_CLOEXEC if close_on_exec else 0
        )
        return int(fcntl.ioctl(self._listener, _ADD_FD, bytearray(request)))

    # The child's memory.

    def read(self, address: int, size: int) -> bytes:
        data = self._read_up_to(address, size) if size else b""
        if len(data) < size:
            raise OSError(errno.EFAULT, "bad address")
        return data

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def read_sockaddr(self, address: int, size: int) -> bytes:
        if not 0 <= size <= MAX_SOCKADDR:
            raise OSError(errno.EINVAL, "bad length")
        return self.read(address, size)

    def read_text(self, address: int) -> str:
        text, end, _ = self._read_up_to(address, MAX_PATH).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG if len(text) == MAX_PATH else errno.EFAULT, "bad path")
        return os.fsdecode(text)

    def write(self, address: int, data: bytes) -> None:
        memory = self._open_memory()
        try:
            written = os.pwrite(memory, data, address & _ADDRESS_MASK)
        except OSError:
            written = 0
        if written < len(data):
            raise OSError(errno.EFAULT, "bad address")

    def _read_up_to(self, address: int, size: int) -> bytes:
        memory = self._open_memory()
        try:
            return os.pread(memory, size, address & _ADDRESS_MASK)
        except OSError:
            return b""

    def _open_memory(self) -> int:
        if self._memory is None:
            self._memory = os.open(f"/proc/{self.thread}/mem", os.O_RDWR)
            self.require_waiting()
        return self._memory

    def release(self) -> None:
        """Closes what was opened to read the child's memory. A later read opens it again."""
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None

    # The child's descriptors and paths.

    def descriptor_path(self, number: int) -> str:
        """Returns a path by which the supervisor reaches the file behind one of the child's descriptors."""
        return f"/proc/{self.thread}/cwd" if number == AT_FDCWD else f"/proc/{self.thread}/fd/{number}"

    def describe(self, number: int) -> str:
        """Returns a descriptor's path, or a text such as `socket:[4711]`."""
        try:
            return os.readlink(self.descriptor_path(number))
        except FileNotFoundError:
            raise OSError(errno.EBADF, "bad descriptor") from None

    def descriptor_flags(self, number: int) -> int:
        return int(self._field(f"fdinfo/{number}", "flags"), 8)

    def absolute(self, path: str, folder: int = AT_FDCWD) -> str:
        """Puts the child's working folder, or the one that it has passed, before a relative path."""
        if not path:
            raise OSError(errno.ENOENT, "empty path")
        if not path.startswith("/"):
            start = self.describe(folder)
            if not start.startswith("/"):
                raise OSError(errno.ENOTDIR, "not a folder")
            path = os.path.join(start, path)
        return path

    def process(self) -> str:
        """Returns the id of the process that made the call."""
        return self._field("status", "Tgid")

    def is_own_process(self, pid: str) -> bool:
        """Whether this is the id of the calling process, or of one of its threads."""
        return os.path.exists(f"/proc/{self.thread}/task/{pid}")

    def _field(self, file: str, name: str) -> str:
        text = Path(f"/proc/{self.thread}/{file}").read_text(errors="replace")
        return text.partition(f"\n{name}:")[2].split(maxsplit=1)[0]
