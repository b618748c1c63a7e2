"""Builds a child's system call filter, which covers what Landlock leaves open.

For each call the filter allows it, fails it, or holds it until the child's supervisor has answered. A
filter sees only the numbers that are passed to a call, and never the memory that they point to.
"""

import errno
import os
import resource
import signal
import socket
import struct
from collections.abc import Iterable

from gateway.sandbox import confine
from gateway.sandbox.syscalls import ARCHITECTURE, LAST_REVIEWED, NUMBERS

UDP_SLOTS = 64
DATAGRAM_CALLS = (
    *("getsockname", "getpeername", "getsockopt", "setsockopt", "ioctl"),
    *("sendto", "sendmsg", "sendmmsg", "recvfrom", "recvmsg", "recvmmsg"),
)
"""These are held only if their descriptor is one of those set aside for UDP."""
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
SOCKET_TYPE_MASK = 0xF
PRIORITY_CALLS = {"setpriority": 0, "ioprio_set": 1}
"""Each has the value of its first argument that stands for one process. The next value is a process group."""
SCHEDULER_CALLS = ("sched_setparam", "sched_setscheduler", "sched_setaffinity", "sched_setattr")
SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
WATCH_CALLS = ("inotify_init", "inotify_init1", "inotify_add_watch")
IPC_CALLS = (
    *("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl"),
    *("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink"),
)
"""System V IPC and POSIX message queues. All processes of a user can reach each other's."""
SHARED_MEMORY = "/dev/shm"
"""A child that may write here already shares memory with others, and so may make the IPC_CALLS too."""

_METADATA_CALLS = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "lchown", "fchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
)
_XATTR_CALLS = (
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat"),
)
# These change a file that is open only for reading: FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR, FS_IOC_SETVERSION
# and ext4's own form of it, FS_IOC_ENABLE_VERITY, FS_IOC_SET_ENCRYPTION_POLICY, BTRFS_IOC_SUBVOL_SETFLAGS.
_FILE_IOCTLS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613, 0x4008941A)
_AF_NETLINK, _NETLINK_ROUTE, _NETLINK_UEVENT = 16, 0, 15
_MSG_FASTOPEN, _TCP_FASTOPEN_CONNECT = 0x20000000, 30
_IP_OPTIONS, _IPV6_ROUTING_OPTIONS = 4, (5, 6, 57)  # IPV6_2292RTHDR, IPV6_2292PKTOPTIONS, IPV6_RTHDR.
_PR_SET_DUMPABLE, _F_SETLEASE = 4, 1024
_F_SETOWN, _F_SETOWN_EX, _SET_OWNER_IOCTLS = 8, 15, (0x8901, 0x8902)  # FIOSETOWN and SIOCSPGRP.

# Classic BPF: the offsets in `seccomp_data`, and the operations.
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = (
    0x20,
    0x54,
    0x15,
    0x25,
    0x35,
    0x45,
    0x06,
)

Code = list[tuple[int, int, int, int]]
"""Instructions: the operation, how many to skip if a test holds and if it does not, and a value."""


def _fail(code: int) -> Code:
    return [(_RETURN, 0, 0, 0x00050000 | code)]


_ALLOW: Code = [(_RETURN, 0, 0, 0x7FFF0000)]
_ASK_SUPERVISOR: Code = [(_RETURN, 0, 0, 0x7FC00000)]
_REFUSE = _fail(errno.EACCES)
_NOT_PERMITTED = _fail(errno.EPERM)
_SUCCEED_WITHOUT_EFFECT = _fail(0)
# Libraries fall back to an older call on this error.
_NO_SUCH_CALL = _fail(errno.ENOSYS)


def udp_descriptors() -> list[range]:
    """Returns the descriptor numbers that a child's UDP sockets get, so that the filter can tell them.

    The first range is within reach of select(). The second is for a process that has filled the first.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    ends = sorted({min(limit, 1024), min(limit, 16384)})
    return [range(end - min(UDP_SLOTS, end // 8), end) for end in ends]


def call_filter(
    landlock: int, udp: list[range], *, parent: int, folder_opens: bool, all_opens: bool, shares_memory: bool
) -> bytes:
    """Returns the program for a kernel with this version of Landlock, and a child of the process `parent`.

    Opening a file for writing is always held. `folder_opens` and `all_opens` say which other opens are.
    """
    rules = _network_rules(landlock) | _file_rules(landlock, folder_opens, all_opens) | _process_rules()
    # Servers send their parent signal 0 to see whether it lives, and many exit on any error.
    rules["kill"] = _argument(0) + _when(parent, _argument(1) + _when(0, _SUCCEED_WITHOUT_EFFECT))
    if not shares_memory:
        rules |= dict.fromkeys(IPC_CALLS, _ASK_SUPERVISOR)
    if landlock < confine.SCOPES_VERSION:
        for name, rule in _signal_rules().items():
            rules[name] = rules.get(name, []) + rule
    for name in DATAGRAM_CALLS:
        rules[name] = rules.get(name, []) + _argument(0)
        for numbers in udp:
            below_the_end = [(_IF_AT_LEAST, 1, 0, numbers.stop), *_ASK_SUPERVISOR]
            rules[name] += _when(numbers.start, below_the_end, _IF_AT_LEAST)
    code = [*_load(_ARCHITECTURE), (_IF_EQUAL, 1, 0, ARCHITECTURE), *_REFUSE]
    # The calls of x32 have high numbers too.
    code += _load(_NUMBER) + _when(LAST_REVIEWED, _NO_SUCH_CALL, _IF_ABOVE)
    for name, rule in rules.items():
        if name in NUMBERS:
            code += _when(NUMBERS[name], rule + _ALLOW)
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code + _ALLOW)


def _network_rules(landlock: int) -> dict[str, Code]:
    # A datagram socket can send to any address without connecting, and only a recent Landlock checks that.
    unix_types = [socket.SOCK_STREAM, socket.SOCK_SEQPACKET]
    if landlock >= confine.UNIX_VERSION:
        unix_types.append(socket.SOCK_DGRAM)

    def unix(action: Code) -> Code:
        of_type = [*_argument(1), (_AND, 0, 0, SOCKET_TYPE_MASK), *_when_any(unix_types, action)]
        return _when(socket.AF_UNIX, of_type + _REFUSE)

    # Programs list the host's interfaces and devices through these two.
    netlink = _argument(2) + _when_any([_NETLINK_ROUTE, _NETLINK_UEVENT], _ALLOW) + _REFUSE
    internet = _when_any([socket.AF_INET, socket.AF_INET6], _ASK_SUPERVISOR)
    rules = {
        "socket": _argument(0) + unix(_ASK_SUPERVISOR) + internet + _when(_AF_NETLINK, netlink) + _REFUSE,
        "socketpair": _argument(0) + unix(_ALLOW) + _REFUSE,
        **dict.fromkeys(("connect", "bind", "listen"), _ASK_SUPERVISOR),
        "setsockopt": _socket_option_rule(),
    }
    # TCP Fast Open connects as it sends. This error tells a program to connect first.
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        rules[name] = _argument(flags) + _when(_MSG_FASTOPEN, _fail(errno.EOPNOTSUPP), _IF_ANY_BIT)
    return rules


def _socket_option_rule() -> Code:
    unsupported = _fail(errno.ENOPROTOOPT)
    code: Code = []
    for level, options, action in (
        # With a source route, packets would go to another host than the one that was checked.
        (socket.IPPROTO_IP, [_IP_OPTIONS], unsupported),
        (socket.IPPROTO_IPV6, _IPV6_ROUTING_OPTIONS, unsupported),
        (socket.IPPROTO_TCP, [_TCP_FASTOPEN_CONNECT], unsupported),
        # A child could share a port with another process of the same user, and take its connections.
        (socket.SOL_SOCKET, [socket.SO_REUSEPORT], _SUCCEED_WITHOUT_EFFECT),
    ):
        code += _argument(1) + _when(level, _argument(2) + _when_any(options, action))
    return code


def _file_rules(landlock: int, folder_opens: bool, all_opens: bool) -> dict[str, Code]:
    rules = {
        **dict.fromkeys((*_METADATA_CALLS, "creat", "mkdir", "mkdirat", *WATCH_CALLS), _ASK_SUPERVISOR),
        # Like inotify, it tells the names of files in any folder.
        "fanotify_init": _NO_SUCH_CALL,
        # An access control list is an extended attribute. Programs cope with a file system that has none.
        **dict.fromkeys(_XATTR_CALLS, _fail(errno.EOPNOTSUPP)),
        "ioctl": _argument(1) + _when_any(_FILE_IOCTLS, _fail(errno.EOPNOTSUPP)),
        # A lease on a file that the child can only read would make the gateway wait to open it.
        "fcntl": _argument(1) + _when(_F_SETLEASE, _REFUSE),
    }
    for name, flags in (("open", 1), ("openat", 2)):
        rules[name] = []
        if landlock < confine.TRUNCATE_VERSION:
            # O_TRUNC empties a file even if it is not opened for writing.
            masked = [*_argument(flags), (_AND, 0, 0, os.O_TRUNC | os.O_ACCMODE)]
            rules[name] += masked + _when_any([os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE], _REFUSE)
        if all_opens:
            rules[name] += _ASK_SUPERVISOR
        else:
            held = WRITE_FLAGS | (os.O_DIRECTORY if folder_opens else 0)
            rules[name] += _argument(flags) + _when(held, _ASK_SUPERVISOR, _IF_ANY_BIT)
    if landlock < confine.TRUNCATE_VERSION:
        rules |= {"truncate": _ASK_SUPERVISOR, "openat2": _NO_SUCH_CALL}
    if landlock < confine.REFER_VERSION:
        rules |= dict.fromkeys(("rename", "renameat", "renameat2", "link", "linkat"), _ASK_SUPERVISOR)
    return rules


def _signal_rules() -> dict[str, Code]:
    """For a Landlock that does not keep signals inside the sandbox."""
    set_owner = _argument(2) + _when(0, _ALLOW) + _ASK_SUPERVISOR
    return {
        **dict.fromkeys(SIGNAL_CALLS, _ASK_SUPERVISOR),
        "kill": _argument(0) + _when(0, _ALLOW) + _ASK_SUPERVISOR,
        # Go sends this to its own threads many times a second. Other programs ignore it.
        "tgkill": _argument(2) + _when(signal.SIGURG, _ALLOW) + _ASK_SUPERVISOR,
        "pidfd_send_signal": _NO_SUCH_CALL,
        # The owner of a file gets a signal when the file is ready. All but F_SETOWN name it by a pointer.
        "fcntl": _argument(1) + _when(_F_SETOWN_EX, _NOT_PERMITTED) + _when(_F_SETOWN, set_owner),
        "ioctl": _argument(1) + _when_any(_SET_OWNER_IOCTLS, _NOT_PERMITTED),
    }


def _priority_rule(one_process: int) -> Code:
    """An id of 0 is the caller's own. The call could also name all the processes of a user."""
    of_process = _argument(1) + _when(0, _ALLOW) + _ASK_SUPERVISOR
    of_group = _argument(1) + _when(0, _ALLOW) + _NOT_PERMITTED
    return _argument(0) + _when(one_process, of_process) + _when(one_process + 1, of_group) + _NOT_PERMITTED


def _process_rules() -> dict[str, Code]:
    return {
        **{name: _priority_rule(one_process) for name, one_process in PRIORITY_CALLS.items()},
        **dict.fromkeys(SCHEDULER_CALLS, _argument(0) + _when(0, _ALLOW) + _ASK_SUPERVISOR),
        # With another process's id, prlimit could starve the gateway of descriptors.
        "prlimit64": _argument(0) + _when(0, _ALLOW) + _REFUSE,
        # The supervisor could not read the memory of a process that is not dumpable.
        "prctl": _argument(0) + _when(_PR_SET_DUMPABLE, _SUCCEED_WITHOUT_EFFECT),
        # A child that outlived its supervisor could otherwise install its own.
        "seccomp": _argument(1) + _when(confine.NEW_LISTENER, _REFUSE, _IF_ANY_BIT),
        # A ring makes its calls where no filter sees them.
        "io_uring_setup": _NO_SUCH_CALL,
        # In a user namespace, these could give a file another path, and the supervisor judges by paths.
        **dict.fromkeys(("open_tree", "open_tree_attr", "fsopen", "fspick", "mount_setattr"), _NO_SUCH_CALL),
        # All instances would share one keyring, and asking for a key can make the kernel look up a name.
        **dict.fromkeys(("add_key", "request_key", "keyctl"), _NO_SUCH_CALL),
    }


def _load(offset: int) -> Code:
    return [(_LOAD, 0, 0, offset)]


def _argument(index: int) -> Code:
    """Loads the low half of an argument. The kernel ignores the high half of those that are tested here."""
    return _load(_ARGUMENTS + 8 * index)


def _when(value: int, body: Code, test: int = _IF_EQUAL) -> Code:
    """Runs `body` if the word that was loaded last passes the test."""
    return [(test, 0, len(body), value), *body]


def _when_any(values: Iterable[int], action: Code) -> Code:
    return [instruction for value in values for instruction in _when(value, action)]
