"""A script that confines its own process and then becomes the child.

Its standard input is a socket, on which it gets the child's three streams and its plan. It answers
with a line that holds its process id, then with its filter's listener, then with the cause if it fails.
It runs before every child, so it imports only what loads at once, and nothing of the gateway's.
"""

import _socket
import ctypes
import marshal
import os
import resource
import stat
import struct

# From linux/landlock.h.
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, MAKE_CHAR, MAKE_BLOCK = (1 << bit for bit in (0, 1, 2, 3, 6, 11))
TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
BIND_AND_CONNECT_TCP, SEND_UDP = 0b11, 1 << 3
ABSTRACT_SOCKETS_AND_SIGNALS = 0b11
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
PATH_RULE = 1
FILE_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
REFER_VERSION, TRUNCATE_VERSION, TCP_VERSION, SCOPES_VERSION, UNIX_VERSION, UDP_VERSION = 2, 3, 4, 6, 9, 10

READ = EXECUTE | READ_FILE | READ_DIR
WRITE = (2 * RESOLVE_UNIX - 1) & ~(MAKE_CHAR | MAKE_BLOCK)
RIGHTS_OF_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX

PR_SET_NO_NEW_PRIVS = 38
SET_MODE_FILTER, NEW_LISTENER, WAIT_KILLABLE = 1, 1 << 3, 1 << 5
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
PR_SET_PDEATHSIG = 1
SIGINT, SIGQUIT, SIGKILL, SIGPIPE, SIGXFSZ = 2, 3, 9, 13, 25

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function} failed: {os.strerror(ctypes.get_errno())}")
    return result


def landlock_version() -> int:
    """0 where there is no Landlock."""
    try:
        return call("syscall", CREATE_RULESET, 0, 0, 1) if os.uname().sysname == "Linux" else 0
    except OSError:
        return 0


def restrict_files(version: int, rules: list[tuple[bytes, int]]) -> None:
    files = (1 << max(count for since, count in FILE_RIGHTS_BY_VERSION.items() if since <= version)) - 1
    # The supervisor binds and connects every socket, so Landlock can refuse all that the child tries itself.
    network = BIND_AND_CONNECT_TCP if version >= TCP_VERSION else 0
    network |= SEND_UDP if version >= UDP_VERSION else 0
    scopes = ABSTRACT_SOCKETS_AND_SIGNALS if version >= SCOPES_VERSION else 0
    ruleset = call("syscall", CREATE_RULESET, struct.pack("QQQ", files, network, scopes), 24, 0)
    for path, rights in rules:
        allow_path(ruleset, path, rights & files)
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    drop_capabilities()
    call("syscall", RESTRICT_SELF, ruleset, 0)


def install_filter(seccomp: int, code: bytes) -> int:
    """Returns the listener, on which the supervisor gets the held calls. `seccomp` is that call's number."""
    program = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // 8, ctypes.addressof(program))
    # With WAIT_KILLABLE (Linux 5.19), a signal handler waits until a held call has been answered.
    for flags in (NEW_LISTENER | WAIT_KILLABLE, NEW_LISTENER):
        try:
            return call("syscall", seccomp, SET_MODE_FILTER, flags, header)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    raise OSError(
        f"it cannot be confined: this host refuses a seccomp filter with a listener ({cause}). It may be "
        "using one itself. To run the backend unconfined, give it `sandbox: off`"
    )


def allow_path(ruleset: int, path: bytes, rights: int) -> None:
    try:
        opened = os.open(path, os.O_PATH)
    except OSError:
        return
    if not stat.S_ISDIR(os.fstat(opened).st_mode):
        rights &= RIGHTS_OF_FILES
    # The gateway checked a path without links. A running child may have put one there since.
    if rights and os.readlink(b"/proc/self/fd/%d" % opened) == path:
        call("syscall", ADD_RULE, ruleset, PATH_RULE, struct.pack("=Qi", rights, opened), 0)
    os.close(opened)


def drop_capabilities() -> None:
    """With its capabilities, root could read other processes' environments.

    One is kept, so that a child of root can still use granted files that another user owns.
    """
    header = struct.pack("Ii", CAPABILITY_VERSION, 0)
    held = ctypes.create_string_buffer(24)
    call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & CAP_DAC_OVERRIDE
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def become_child(channel: _socket.socket) -> None:
    _, [(_, _, streams)], _, _ = channel.recvmsg(1, _socket.CMSG_SPACE(12))
    plan = marshal.loads(b"".join(iter(lambda: channel.recv(65536), b"")))
    for target, stream in enumerate(struct.unpack("3i", streams)):
        os.dup2(stream, target)
        os.close(stream)
    # Python and the keeper's shell ignore these, and a child would inherit that.
    for number in (SIGINT, SIGQUIT, SIGPIPE, SIGXFSZ):
        libc.signal(number, None)
    os.close(plan["mailbox"])  # It will hold the listener, with which a child could answer its own calls.
    os.chdir(plan["cwd"])
    if plan["landlock"]:
        restrict_files(*plan["landlock"])
        listener = install_filter(*plan["seccomp"])
        channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.close(listener)
    if plan["lock"] is not None:
        os.close(plan["lock"])
        # The lock ends with the keeper, so the child must not outlive a keeper that is killed.
        if os.uname().sysname == "Linux":
            call("prctl", PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)
    if plan["memory"]:
        resource.setrlimit(resource.RLIMIT_DATA, (plan["memory"], plan["memory"]))
    try:
        os.execve(plan["argv"][0], plan["argv"], plan["env"])
    except FileNotFoundError as error:
        raise OSError(f"the interpreter or the #! line of {os.fsdecode(error.filename)} is wrong") from None


if __name__ == "__main__":
    gateway = _socket.socket(fileno=os.dup(0))
    os.setsid()
    gateway.sendall(b"%d\n" % os.getpid())
    try:
        become_child(gateway)
    except (OSError, ValueError) as error:
        gateway.sendall(str(error).encode(errors="replace"))
        raise SystemExit(127) from None
