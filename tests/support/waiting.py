import asyncio
import inspect
import socket
import time


async def eventually(check, seconds=20):
    """Polls until `check` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while True:
        value = check()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)


def free_port():
    """Left in TIME_WAIT, so that the kernel gives it to nobody else before its server binds it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
