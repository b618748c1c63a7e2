"""A child's inotify watches.

The kernel tells a watcher the name of each file that changes in a folder, and Landlock has no say in that.
So the supervisor creates each inotify instance, keeps a copy, and adds the watches itself.
"""

import errno
import os
from typing import NamedTuple

from gateway.sandbox import confine
from gateway.sandbox.file_rules import FileRules
from gateway.sandbox.supervisor.held_calls import HeldCall
from gateway.sandbox.supervisor.pinned_files import pin_as_child

MAX_INSTANCES = 32

_INOTIFY = "anon_inode:inotify"
# From linux/inotify.h.
_ALL_EVENTS, _DELETE_SELF, _DONT_FOLLOW = 0xFFF, 0x400, 0x02000000


class _Descriptor(NamedTuple):
    """Where the child has an inotify instance. /proc gives them all the same name."""

    process: str
    number: int

    @property
    def is_open(self) -> bool:
        try:
            return os.readlink(f"/proc/{self.process}/fd/{self.number}") == _INOTIFY
        except OSError:
            return False


class Watches:
    """Answers the inotify calls of one child."""

    def __init__(self, files: FileRules) -> None:
        self._files = files
        self._copies: dict[_Descriptor, int] = {}
        """Our descriptor for each of the child's, oldest first."""

    def answer(self, call: HeldCall) -> None:
        if call.name == "inotify_add_watch":
            call.succeed(self._add_watch(call))
        else:
            self._create(call, call.integer(0) if call.name == "inotify_init1" else 0)

    def close_all(self) -> None:
        while self._copies:
            os.close(self._copies.popitem()[1])

    def _create(self, call: HeldCall, flags: int) -> None:
        for closed in [each for each in self._copies if not each.is_open]:
            os.close(self._copies.pop(closed))
        if len(self._copies) >= MAX_INSTANCES:
            raise OSError(errno.EMFILE, "too many inotify instances")
        process = call.process()
        ours = confine.call("inotify_init1", flags | os.O_CLOEXEC)
        try:
            number = call.succeed_with_descriptor(ours, close_on_exec=bool(flags & os.O_CLOEXEC))
        except OSError:
            os.close(ours)
            raise
        theirs = _Descriptor(process, number)
        if theirs in self._copies:  # Another thread has closed it since we looked.
            os.close(self._copies.pop(theirs))
        self._copies[theirs] = ours

    def _add_watch(self, call: HeldCall) -> int:
        ours, mask = self._copy_of(call, call.integer(0)), call.arguments[2] & 0xFFFFFFFF
        path = call.absolute(call.read_text(call.arguments[1]))
        with pin_as_child(call, path, follow_link=not mask & _DONT_FOLLOW) as file:
            if not self._files.may_read(file.real_path) and file.real_path not in self._files.listable:
                # Programs watch each folder above a file, and some give up on an error. So the watch is
                # made, and tells nothing but the end of the folder itself.
                mask = mask & ~_ALL_EVENTS | _DELETE_SELF
            return confine.call("inotify_add_watch", ours, file.handle.encode(), mask & ~_DONT_FOLLOW)

    def _copy_of(self, call: HeldCall, number: int) -> int:
        """A descriptor that was inherited or duplicated is taken for the likeliest of the child's own."""
        if call.describe(number) != _INOTIFY or not self._copies:
            raise OSError(errno.EINVAL, "not an inotify instance")
        theirs = _Descriptor(call.process(), number)
        if theirs not in self._copies:
            inherited = [each for each in self._copies if each.number == number]
            theirs = (inherited or list(self._copies))[-1]
        return self._copies[theirs]
