"""Changes to files that Landlock does not judge: their mode, owner and times, and more on old kernels."""

import errno
import os
import stat
import struct
from collections.abc import Callable

from gateway.sandbox import confine
from gateway.sandbox.denials import Denial
from gateway.sandbox.file_rules import FileRules
from gateway.sandbox.supervisor.held_calls import AT_FDCWD, HeldCall
from gateway.sandbox.supervisor.pinned_files import PinnedFile, pin_as_child
from gateway.sandbox.syscalls import NUMBERS

_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = 0x100, 0x400, 0x1000
_RENAME_WHITEOUT = 4

# Each call's parameters. `fd` alone is the file itself, and with `path` it is the folder to start from.
_SIGNATURES = {
    "chmod": ("path", "mode"),
    "fchmod": ("fd", "mode"),
    "fchmodat": ("fd", "path", "mode"),
    "fchmodat2": ("fd", "path", "mode", "flags"),
    "chown": ("path", "user", "group"),
    "lchown": ("path", "user", "group"),
    "fchown": ("fd", "user", "group"),
    "fchownat": ("fd", "path", "user", "group", "flags"),
    "utime": ("path", "utimbuf"),
    "utimes": ("path", "timevals"),
    "futimesat": ("fd", "path", "timevals"),
    "utimensat": ("fd", "path", "timespecs", "flags"),
    "truncate": ("path", "length"),
    "rename": ("path", "new_path"),
    "renameat": ("fd", "path", "new_fd", "new_path"),
    "renameat2": ("fd", "path", "new_fd", "new_path", "flags"),
    "link": ("path", "new_path"),
    "linkat": ("fd", "path", "new_fd", "new_path", "flags"),
}
CALLS = tuple(_SIGNATURES)
_INTEGERS = ("fd", "new_fd", "mode", "user", "group", "flags")


class Metadata:
    """Makes these changes for one child, to the files that it may write."""

    def __init__(self, files: FileRules, report: Callable[[Denial], None]) -> None:
        self._files = files
        self._report = report

    def answer(self, call: HeldCall) -> None:
        given = {
            name: call.integer(index) if name in _INTEGERS else call.arguments[index]
            for index, name in enumerate(_SIGNATURES[call.name])
        }
        if "new_path" in given:
            self._move_or_link(call, given)
            return
        with _pin(call, given) as file:
            call.require_waiting()
            path = file.real_path
            # Every child may write to /dev/null, but none may change its mode.
            if not self._files.may_write(path) or stat.S_ISCHR(file.mode) or stat.S_ISBLK(file.mode):
                if denial := self._files.write_denial(path, is_folder=stat.S_ISDIR(file.mode)):
                    self._report(denial)
                raise OSError(errno.EACCES, "refused")
            _change(call, given, file)
        call.succeed()

    def _move_or_link(self, call: HeldCall, given: dict[str, int]) -> None:
        """Landlock 1 refuses every move and link from one folder to another, which breaks uv and npm.

        Those between two places that the child may write are made here. Landlock judges the rest.
        """
        old = call.absolute(call.read_text(given["path"]), given.get("fd", AT_FDCWD))
        new = call.absolute(call.read_text(given["new_path"]), given.get("new_fd", AT_FDCWD))
        (old_parent, old_name), (new_parent, new_name) = _split(old), _split(new)
        flags = given.get("flags", 0)
        with pin_as_child(call, old_parent) as source, pin_as_child(call, new_parent) as target:
            call.require_waiting()
            is_link = call.name.startswith("link")
            if is_link and not os.path.islink(os.path.join(os.fsencode(source.handle), old_name)):
                flags &= ~_AT_SYMLINK_FOLLOW  # Python 3.14 always asks for that, with nothing to follow.
            # A link that is followed may lead anywhere, and a whiteout is a device.
            is_plain = not flags & (_AT_SYMLINK_FOLLOW | _AT_EMPTY_PATH if is_link else _RENAME_WHITEOUT)
            if not (is_plain and all(self._files.may_write(each.real_path) for each in (source, target))):
                call.proceed()
                return
            number = NUMBERS["linkat" if is_link else "renameat2"]
            confine.call("syscall", number, source.descriptor, old_name, target.descriptor, new_name, flags)
        call.succeed()


def _pin(call: HeldCall, given: dict[str, int]) -> PinnedFile:
    descriptor, flags = given.get("fd", AT_FDCWD), given.get("flags", 0)
    if given.get("path"):
        path = call.read_text(given["path"])
        if path or not flags & _AT_EMPTY_PATH:
            follow = call.name != "lchown" and not flags & _AT_SYMLINK_NOFOLLOW
            return pin_as_child(call, call.absolute(path, descriptor), follow_link=follow)
    elif descriptor == AT_FDCWD:
        raise OSError(errno.EFAULT if "path" in given else errno.EBADF, "no file is named")
    try:
        return PinnedFile(call.descriptor_path(descriptor))
    except FileNotFoundError:
        raise OSError(errno.EBADF, "bad descriptor") from None


def _change(call: HeldCall, given: dict[str, int], file: PinnedFile) -> None:
    if "mode" in given:
        if stat.S_ISLNK(file.mode):
            raise OSError(errno.EOPNOTSUPP, "a link has no mode")
        os.chmod(file.handle, stat.S_IMODE(given["mode"] & 0xFFFF))
    elif "user" in given:
        confine.call("fchownat", file.descriptor, b"", given["user"], given["group"], _AT_EMPTY_PATH)
    elif "length" in given:
        confine.call("truncate", os.fsencode(file.handle), given["length"])
    else:
        confine.call("utimensat", AT_FDCWD, os.fsencode(file.handle), _timespecs(call, given), 0)


def _timespecs(call: HeldCall, given: dict[str, int]) -> bytes | None:
    """Returns the two times as `utimensat` takes them. None stands for now."""
    if address := given.get("timespecs"):
        return call.read(address, struct.calcsize("4q"))
    if address := given.get("timevals"):
        accessed, accessed_micro, modified, modified_micro = call.unpack("4q", address)
        if not (0 <= accessed_micro < 10**6 and 0 <= modified_micro < 10**6):
            raise OSError(errno.EINVAL, "bad time")
        return struct.pack("4q", accessed, accessed_micro * 1000, modified, modified_micro * 1000)
    if address := given.get("utimbuf"):
        accessed, modified = call.unpack("2q", address)
        return struct.pack("4q", accessed, 0, modified, 0)
    return None


def _split(path: str) -> tuple[str, bytes]:
    """Returns the folder, and a last name that holds no slash and so cannot lead out of that folder."""
    folder, name = os.path.split(path.rstrip("/"))
    return folder or "/", os.fsencode(name)
