"""A child's connections, to listeners that these tests open on loopback."""

import os
import resource
import socket
import tempfile
from contextlib import ExitStack

import psutil
import pytest

from gateway.sandbox.denials import DENIALS
from gateway.sandbox.supervisor import open_sockets
from tests.sandbox.hosting import BOB, DENIED, probe, put, refused
from tests.support.waiting import eventually, free_port

LOOPBACK_FORMS = ("127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::", "::ffff:0.0.0.0", "127.0.0.2")


@pytest.fixture
def listen():
    """`listen()` opens a TCP port on both loopbacks, and `listen(SOCK_DGRAM)` a UDP one."""
    with ExitStack() as stack:

        def make(kind=socket.SOCK_STREAM):
            server = stack.enter_context(socket.socket(socket.AF_INET6, kind))
            server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            server.bind(("::", 0))
            server.settimeout(10)
            if kind == socket.SOCK_STREAM:
                server.listen(1024)
            return server

        yield make


def port_of(server):
    return server.getsockname()[1]


def nothing_reached(server):
    server.setblocking(False)
    try:
        server.accept() if server.type == socket.SOCK_STREAM else server.recv(1)
    except BlockingIOError:
        return True
    return False


def connect(port, address="127.0.0.1"):
    family = "socket.AF_INET6" if ":" in address else "socket.AF_INET"
    return f"socket.socket({family}).connect(({address!r}, {port}))"


def send(port, address="127.0.0.1"):
    family = "socket.AF_INET6" if ":" in address else "socket.AF_INET"
    return f"socket.socket({family}, socket.SOCK_DGRAM).sendto(b'x', ({address!r}, {port}))"


async def test_by_default_loopback_is_refused_in_every_form(host, listen, any_kernel):
    tcp, udp = listen(), listen(socket.SOCK_DGRAM)
    child = await host.start(probe())
    for address in LOOPBACK_FORMS:
        assert await child.attempt(connect(port_of(tcp), address)) == DENIED, address
        assert await child.attempt(send(port_of(udp), address)) == DENIED, address
    assert nothing_reached(tcp)
    assert nothing_reached(udp)


async def test_a_refusal_is_reported_once_with_a_line_that_allows_it(host, listen, caplog):
    port = port_of(listen())
    child = await host.start(probe())
    for _ in range(3):
        await child.attempt(connect(port))
    await eventually(lambda: [record.count for record in DENIALS.all()] == [3])
    (line,) = caplog.messages
    assert line == (
        f'backend one: the sandbox did not let it connect to "127.0.0.1:{port}". '
        f'To allow it, write `network: [public, "127.0.0.1:{port}"]` in its `sandbox`.'
    )
    (record,) = await refused()
    allowed = await host.start(probe(sandbox={record.key: ["public", record.value]}))
    assert await allowed.attempt(connect(port)) is None


async def test_only_a_url_that_the_operator_fixed_opens_its_host(host, listen, monkeypatch):
    argument, variable, with_user, secret, proxy, claim = (port_of(listen()) for _ in range(6))
    monkeypatch.setenv("CACHE", f"redis://[::1]:{variable}/0")
    put(host.folder / "vault/alice", f"http://127.0.0.1:{secret}")
    env = {
        "CACHE": "${CACHE}",
        "MINE": f"postgres://{{user}}@127.0.0.1:{with_user}/db",
        "THEIRS": "${file:vault/{user}}",
        "HTTPS_PROXY": f"http://127.0.0.1:{proxy}",
        "BY_TENANT": f"http://{{tenant}}.localhost:{claim}",
    }
    child = await host.start(probe(f"--db=postgresql://localhost:{argument}/db", env=env))
    for port, address in (
        (argument, "127.0.0.1"),
        (argument, "::1"),
        (variable, "::1"),
        (with_user, "127.0.0.1"),
    ):
        assert await child.attempt(connect(port, address)) is None
    for port in (variable, secret, proxy, claim):
        assert await child.attempt(connect(port)) == DENIED


async def test_a_list_allows_its_items_and_no_others(host, listen, any_kernel):
    by_name, by_range, by_number, in_url = (port_of(listen()) for _ in range(4))
    network = [f"localhost:{by_name}", f"127.0.0.0/31:{by_range}", by_number]
    child = await host.start(probe(f"http://127.0.0.1:{in_url}", sandbox={"network": network}))
    for port, address in ((by_name, "::1"), (by_range, "::ffff:127.0.0.1"), (by_number, "127.0.0.2")):
        assert await child.attempt(connect(port, address)) is None
    for port, address in ((by_name, "127.0.0.2"), (by_range, "127.0.0.2"), (in_url, "127.0.0.1")):
        assert await child.attempt(connect(port, address)) == DENIED


async def test_false_allows_nothing(host, listen):
    port = port_of(listen())
    child = await host.start(probe(f"http://127.0.0.1:{port}", sandbox={"network": False}))
    assert await child.attempt(connect(port)) == DENIED
    assert await child.attempt(send(port)) == DENIED
    assert await child.attempt("socket.socket().listen()") == DENIED
    assert await child.attempt("len(socket.socketpair())") == 2


@pytest.mark.parametrize("listed", [False, True])
async def test_no_setting_opens_the_gateways_own_services(host, listen, listed):
    public, admin, redis, backend, check, other = (port_of(listen()) for _ in range(6))
    reserved, stopped = (public, admin, redis, backend, check), free_port()
    network = ["0.0.0.0/0", "::/0", *(f"localhost:{port}" for port in reserved)] if listed else True
    child = await host.start(
        probe(sandbox={"network": network}),
        others={
            "crm": {"url": f"http://localhost:{backend}/mcp"},
            "down": {"url": f"http://[::1]:{stopped}"},
        },
        listen=f"0.0.0.0:{public}",
        admin=f"127.0.0.1:{admin}",
        redis=f"redis://:password@127.0.0.1:{redis}",
        secret="s" * 32,
        checks={"opa": {"type": "opa", "url": f"http://127.0.0.1:{check}/v1/data/mcp/allow"}},
    )
    for port in reserved:
        for address in LOOPBACK_FORMS:
            assert await child.attempt(connect(port, address)) == DENIED, address
    assert all("no setting allows it" in record.advice for record in await refused())
    for family, address in (("AF_INET", "127.0.0.1"), ("AF_INET", ""), ("AF_INET6", "::")):
        assert await child.attempt(f"socket.socket(socket.{family}).bind(({address!r}, {stopped}))") == DENIED
    assert await child.attempt(connect(other)) is None
    # A reload binds the child that is already running.
    host.configure(probe(), others={"new": {"url": f"http://127.0.0.1:{other}/mcp"}})
    assert await child.attempt(connect(other)) == DENIED


async def test_a_listener_is_for_its_own_instance_alone(host, any_kernel):
    alice = await host.start(probe(sandbox={"network": True}))
    bob = await host.start(caller=BOB)
    port = await alice.run("sys.kept = socket.create_server(('', 0)); result = sys.kept.getsockname()[1]")
    assert await alice.attempt(connect(port)) is None
    assert await bob.attempt(connect(port)) == DENIED
    assert await bob.attempt(f"socket.create_server(('', {port}), reuse_port=True)") == "EADDRINUSE"


async def test_a_port_that_a_child_has_given_up_is_no_longer_its_own(host):
    child = await host.start(probe(sandbox={"network": []}))
    port = await child.run("""
        with socket.socket() as finder:
            finder.bind(('127.0.0.1', 0))
            result = finder.getsockname()[1]
        sys.kept = socket.create_server(('127.0.0.1', result))
        subprocess.run([sys.executable, '-c', f'import socket; socket.create_connection(("localhost", {result}))'], check=True)
        sys.kept.shutdown(socket.SHUT_RDWR)
    """)  # noqa: E501
    with socket.create_server(("127.0.0.1", port)):
        assert await child.attempt(connect(port)) == DENIED


async def test_connections_behave_as_the_kernels_own(host, listen, any_kernel):
    server, closed = listen(), free_port()
    child = await host.start(probe(sandbox={"network": ["127.0.0.1"]}))
    result = await child.run(f"""
        import errno, select
        s = socket.socket()
        s.setblocking(False)
        s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        watcher = select.epoll()
        watcher.register(s, select.EPOLLOUT)
        codes = [s.connect_ex(('127.0.0.1', {port_of(server)}))]
        assert watcher.poll(10) == [(s.fileno(), select.EPOLLOUT)]
        codes.append(s.connect_ex(('127.0.0.1', {port_of(server)})))
        assert s.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) and not os.get_blocking(s.fileno())
        s.sendmsg([b'one ', b'two'])
        s.close()
        again = socket.socket()
        codes += [again.connect_ex(('127.0.0.1', port)) for port in ({closed}, {port_of(server)})]
        assert os.get_blocking(again.fileno())
        result = [errno.errorcode.get(code) for code in codes]
    """)
    assert result == ["EINPROGRESS", "EISCONN", "ECONNREFUSED", None]
    with server.accept()[0] as accepted, accepted.makefile("rb") as stream:
        assert stream.read() == b"one two"


async def test_udp_goes_both_ways_and_only_allowed_peers_are_heard(host, listen, any_kernel):
    peer, stranger = listen(socket.SOCK_DGRAM), listen(socket.SOCK_DGRAM)
    address = ("127.0.0.1", port_of(peer))
    child = await host.start(probe(sandbox={"network": [f"127.0.0.1:{port_of(peer)}"]}))
    await child.run(f"""
        sys.kept = socket.socket(type=socket.SOCK_DGRAM)
        sys.kept.sendto(b'one', {address})
        sys.kept.sendmsg([b't', b'wo'], [], 0, {address})
    """)
    assert peer.recv(9) == b"one"
    data, source = peer.recvfrom(9)
    assert data == b"two"
    stranger.sendto(b"unasked", source)
    peer.sendto(b"first", source)
    peer.sendto(b"second", source)
    assert await child.attempt("sys.kept.recvfrom(9)") == ["b'first'", list(address)]
    assert await child.attempt("sys.kept.recvmsg(3)") == ["b'sec'", [], socket.MSG_TRUNC, list(address)]
    assert await child.run("sys.kept.settimeout(0.01); sys.kept.recv(9)") == "TimeoutError"
    await child.run(f"sys.kept.connect({address}); os.write(sys.kept.fileno(), b'three')")
    assert peer.recv(9) == b"three"
    own = await child.run("""
        first, second = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
        first.bind(('127.0.0.1', 0))
        __import__('threading').Timer(0.05, second.sendto, (b'own', first.getsockname())).start()
        result = first.recv(9)
    """)
    assert own == "b'own'"


async def test_a_udp_socket_tells_the_address_of_an_interface(host):
    child = await host.start(probe())
    request = "__import__('fcntl').ioctl(socket.socket(type=socket.SOCK_DGRAM), 0x8915, b'lo' + bytes(38))"
    assert await child.attempt(f"socket.inet_ntoa({request}[20:24])") == "127.0.0.1"


async def test_other_ways_to_send_are_closed(host, listen, any_kernel):
    tcp, udp = listen(), listen(socket.SOCK_DGRAM)
    child = await host.start(probe())
    for code, error in {
        f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {port_of(tcp)}))": "ENOTSUP",
        "socket.socket().setsockopt(socket.IPPROTO_TCP, 30, 1)": "ENOPROTOOPT",  # Fast Open on connect.
        "socket.socket(socket.AF_INET6).setsockopt(socket.IPPROTO_IPV6, 57, b'')": "ENOPROTOOPT",  # A route.
        "socket.socket(proto=262)": "EPROTONOSUPPORT",  # Multipath TCP.
        "socket.socket(type=socket.SOCK_RAW, proto=1)": "EPROTONOSUPPORT",
        "socket.socket(type=socket.SOCK_DGRAM, proto=1)": "EPROTONOSUPPORT",
        "socket.socket(socket.AF_PACKET, socket.SOCK_RAW)": DENIED,
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 2)": DENIED,
    }.items():
        assert await child.attempt(code) == error, code
    await child.run(f"""
        s = socket.socket(type=socket.SOCK_DGRAM)
        s.dup().sendmsg([b'x'], [], 0, ('127.0.0.1', {port_of(udp)}))
        s.connect(('127.0.0.1', {port_of(udp)}))
        os.write(s.fileno(), b'x')
        sys.kept = s
    """)
    await refused()
    assert nothing_reached(tcp)
    assert nothing_reached(udp)
    io_uring_setup = "__import__('ctypes').CDLL(None).syscall(425, 1, bytes(120))"
    assert await child.attempt(io_uring_setup) == -1


async def test_a_thread_that_swaps_the_address_or_the_socket_gains_nothing(host, listen, any_kernel):
    allowed, forbidden = listen(), listen()
    child = await host.start(probe(sandbox={"network": [f"127.0.0.1:{port_of(allowed)}"]}))
    outcomes = await child.run(f"""
        import ctypes, struct, threading
        libc = ctypes.CDLL(None)
        forms = [struct.pack('<H', 2) + struct.pack('!H4B8x', port, 127, 0, 0, 1)
                 for port in ({port_of(allowed)}, {port_of(forbidden)})]
        address, result, sockets = ctypes.create_string_buffer(16), [], [socket.socket()]
        slot = os.dup(0)

        def swap():
            while len(result) < 300:
                for form, current in zip(forms, (sockets[-1], unix)):
                    ctypes.memmove(address, form, 16)
                    os.dup2(sockets[-1].fileno() if len(result) % 2 else current.fileno(), slot)

        unix = socket.socket(socket.AF_UNIX)
        swapper = threading.Thread(target=swap)
        swapper.start()
        while len(result) < 300:
            sockets.append(socket.socket())
            os.dup2(sockets[-1].fileno(), slot)
            result.append(libc.connect(slot, address, 16))
        swapper.join()
    """)
    assert set(outcomes) == {0, -1}
    assert not nothing_reached(allowed)
    assert nothing_reached(forbidden)


async def test_a_unix_socket_is_reached_only_when_granted_or_its_own(host, any_kernel):
    with ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/s"
        abstract = f"\0test-{os.getpid()}"
        for address in (path, abstract):
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(address)
            server.listen()
        child = await host.start(probe(sandbox={"network": True}))
        code = "socket.socket(socket.AF_UNIX).connect({!r})"
        assert await child.attempt(code.format(path)) == DENIED
        assert await child.attempt(code.format(abstract)) == "ECONNREFUSED"
        link = f"os.chdir(os.environ['HOME']); os.symlink({path!r}, 'link'); {code.format('link')}"
        assert await child.run(link) == DENIED
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(f"{path}2")
        datagram = f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', '{path}2')"
        assert await child.attempt(datagram) == DENIED
        for own in ("mine", f"{abstract}-mine"):
            serve = f"s = socket.socket(socket.AF_UNIX); s.bind({own!r}); s.listen(); {code.format(own)}"
            assert await child.run(serve) is None
        (record,) = await refused()
        granted = await host.start(probe(sandbox={record.key: [record.value]}))
        assert await granted.attempt(code.format(path)) is None


async def test_the_sockets_that_the_gateway_holds_are_bounded_and_freed(host, monkeypatch):
    monkeypatch.setattr(open_sockets, "MAX_PER_CHILD", 40)
    before = psutil.Process().num_fds()
    child = await host.start(probe())
    for kind in ("socket.SOCK_STREAM", "socket.SOCK_DGRAM"):
        assert await child.attempt(f"[socket.socket(type={kind}) for _ in range(41)]") == "EMFILE"
        assert await child.attempt(f"len([socket.socket(type={kind}).close() for _ in range(100)])") == 100
    await child.run("sys.kept = socket.socket(), socket.socket(type=socket.SOCK_DGRAM)")
    await child.child.stop()
    assert psutil.Process().num_fds() <= before


def test_one_tenants_children_leave_sockets_for_the_others(monkeypatch):
    monkeypatch.setattr(open_sockets.resource, "getrlimit", lambda _: (1024, 1024))
    quota = open_sockets.SocketQuota()

    def take_all(tenant, child_has_few):
        taken = 0
        while quota.has_room(tenant, 1, child_has_few=child_has_few):
            quota.add(tenant, 1)
            taken += 1
        return taken

    assert take_all("acme", child_has_few=False) == 64
    assert take_all("acme", child_has_few=True) == 64
    assert take_all("globex", child_has_few=False) == 32
    quota.add("acme", -128)
    assert take_all("globex", child_has_few=False) == 32


async def test_a_spare_childs_sockets_count_against_the_tenant_that_takes_it_over(host, monkeypatch):
    monkeypatch.setattr(open_sockets, "QUOTA", open_sockets.SocketQuota())
    open_sockets.QUOTA.add("acme", resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
    child = await host.start(probe())
    assert await child.attempt("socket.socket().close()") == "EMFILE"
    child.child.serve(BOB)
    assert await child.attempt("socket.socket().close()") is None


async def test_bad_arguments_get_the_kernels_errors(host):
    child = await host.start(probe())
    errors = await child.run("""
        import ctypes, errno
        libc = ctypes.CDLL(None, use_errno=True)
        tcp, udp, result = socket.socket(), socket.socket(type=socket.SOCK_DGRAM), []
        for function, *arguments in (
            (libc.connect, tcp.fileno(), None, 16),
            (libc.connect, tcp.fileno(), bytes(16), -1),
            (libc.connect, 0, bytes(16), 16),
            (libc.connect, 500, bytes(16), 16),
            (libc.sendmsg, udp.fileno(), ctypes.c_long(-1), 0),
            (libc.send, udp.fileno(), b'x', ctypes.c_long(2**40), 0),
            (libc.send, udp.fileno(), b'x', 1, 0),
            (libc.chmod, ctypes.c_long(8), 0),
            (libc.chmod, b'x' * 5000, 0),
            (libc.fchmod, 500, 0),
        ):
            assert function(*arguments) == -1
            result.append(errno.errorcode[ctypes.get_errno()])
    """)
    assert errors == [
        *("EFAULT", "EINVAL", "ENOTSOCK", "EBADF", "EFAULT", "EMSGSIZE", "EDESTADDRREQ"),
        *("EFAULT", "ENAMETOOLONG", "EBADF"),
    ]


async def test_a_listener_of_another_type_does_not_make_an_abstract_address_the_childs_own(host):
    address = f"\0test-{os.getpid()}-types"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        child = await host.start(probe(sandbox={"network": False}))
        outcome = await child.run(f"""
            own = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            own.bind({address!r})
            own.listen()
            socket.socket(socket.AF_UNIX).connect({address!r})
        """)
        assert outcome == "ECONNREFUSED"
        assert nothing_reached(server)
