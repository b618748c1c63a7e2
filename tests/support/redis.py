import signal
import subprocess

import redis

from tests.support.waiting import eventually, free_port, is_listening

PASSWORD = "p@ss word"
QUOTED = "p%40ss%20word"


class RedisServer:
    """A real server with a password, which saves nothing unless it is told to."""

    def __init__(self, folder, *lines, sentinel=False):
        self.port, self.folder, self.process = free_port(), folder, None
        self.url = f"redis://:{QUOTED}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, password=PASSWORD, socket_timeout=10)
        folder.mkdir()
        basics = [
            f"port {self.port}",
            "bind 127.0.0.1",
            f'requirepass "{PASSWORD}"',
            f"dir {folder}",
            "logfile log",
        ]
        (folder / "redis.conf").write_text("\n".join([*basics, *([] if sentinel else ['save ""']), *lines]))
        self._command = ["redis-server", folder / "redis.conf", *(["--sentinel"] if sentinel else [])]

    async def start(self):
        self.process = subprocess.Popen(self._command)
        await eventually(lambda: is_listening(self.port))
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
