"""The processes of one row: backends, the gateway and its peers, each on its own side of the machine."""

import asyncio
import itertools
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template

import psutil
import yaml

from benchmarks.backend import Json, encode
from benchmarks.client import Client, Failure
from benchmarks.load import CONNECTIONS, Contender
from benchmarks.report import RATE
from benchmarks.work import Work, small_call
from gateway.auth.tokens.minting import mint
from gateway.config.settings import Settings, load_settings

HERE = Path(__file__).parent
TOOLS = HERE.parent / ".tools"
GATEWAY = str(Path(sys.executable).with_name("mcp-gateway"))
MCP_PROXY = TOOLS / "mcp-proxy/node_modules/.bin/mcp-proxy"
FASTMCP_PYTHON = TOOLS / "fastmcp/bin/python"

ALL_CORES = sorted(os.sched_getaffinity(0))
BRIDGE_CORES, OTHER_CORES = ALL_CORES[-1:], ALL_CORES[:-1] or ALL_CORES
START_SECONDS = 60
NODE_WARM_UP = 10_000
"""Calls. Until V8 has compiled its hot code, mcp-proxy costs up to four times as much."""

ALLOW_ALL = {"tools": {"*": "allow"}}
# Every call is still counted against these.
ROOMY = {"user_rate": "1000000/second", "tenant_rate": "1000000/second"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def pinned(command: list[object], cores: list[int] = BRIDGE_CORES) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, command)]


async def is_ready(admin_port: int) -> bool:
    connection = await Client(admin_port, "", "").connect()
    connection.send("GET /readyz HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n", b"")
    await connection.wait()
    return connection.status == 200


def stdio_backend(era: str, *options: str) -> Json:
    """An entry for `backends`."""
    cores = map(str, OTHER_CORES)
    return {"command": sys.executable, "args": [str(HERE / "backend.py"), era, *options, "--cores", *cores]}


@dataclass
class Bridge:
    process: psutil.Popen
    port: int
    # Peers ignore it, but they get as many bytes to read as the gateway does.
    bearer: str = "x" * 450

    async def client(self, era: str, token: str = "") -> Client:
        client = Client(self.port, era, token or self.bearer)
        await client.greet()
        client.close()
        return client

    async def contender(self, era: str, work: Work = small_call, connections: int = CONNECTIONS) -> Contender:
        return Contender([await self.client(era) for _ in range(connections)], [self.process], work)


class Gateway(Bridge):
    def __init__(self, process: psutil.Popen, settings: Settings, start_seconds: float) -> None:
        self._settings, self.start_seconds = settings, start_seconds
        super().__init__(process, settings.listen.port, self.token("alice"))

    def token(self, user: str, tenant: str = "acme", groups: Iterable[str] = ()) -> str:
        return mint(self._settings, tenant=tenant, user=user, groups=groups)

    @property
    def memory(self) -> int:
        return self.process.memory_info().rss


class Rig:
    def __init__(self, folder: Path, profile: Path | None = None) -> None:
        """`profile` is how the names of the gateways' cProfile files begin."""
        self.folder, self._profile = folder, profile
        self._numbers = itertools.count()
        self._processes: list[psutil.Popen] = []

    def new_folder(self) -> Path:
        folder = self.folder / str(next(self._numbers))
        folder.mkdir()
        return folder

    async def start(self, command: list[object], port: int, cores: list[int] = BRIDGE_CORES) -> psutil.Popen:
        """Returns once the port accepts connections."""
        log = self.new_folder() / "log.txt"
        with log.open("wb") as output:
            process = psutil.Popen(
                pinned(command, cores), stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._processes.append(process)
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                return process
            await asyncio.sleep(0.005)
        raise Failure(f"{command[0]} did not start: {log.read_text()[-1000:]}")

    def stop(self) -> None:
        while self._processes:
            process = self._processes.pop()
            if process.poll() is None:
                process.terminate()
                if psutil.wait_procs([process], timeout=5)[1]:
                    process.kill()
                    process.wait()

    async def http_backend(self, era: str, *options: str) -> Json:
        """An entry for `backends`."""
        port = free_port()
        entry = stdio_backend(era, "--port", str(port), *options)
        await self.start([entry["command"], *entry["args"]], port, OTHER_CORES)
        return {"url": f"http://127.0.0.1:{port}/mcp"}

    async def redis(self) -> tuple[int, psutil.Popen]:
        """Returns its port and its process."""
        port = free_port()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", self.folder]
        return port, await self.start(command, port, OTHER_CORES)

    def replica_settings(self, redis_port: int) -> Json:
        """What the replicas on one Redis have in common."""
        return {
            "url": "https://gateway.example/mcp",
            "redis": f"redis://127.0.0.1:{redis_port}",
            "secret": secrets.token_hex(32),
            "data_dir": str(self.new_folder()),
        }

    def configure(self, backends: dict[str, Json], policy: Json = ALLOW_ALL, **settings: object) -> Path:
        """Writes a config in which all that is not given is the default. One backend has no prefix."""
        folder, listen = self.new_folder(), f"127.0.0.1:{free_port()}"
        prefix = {"prefix": ""} if len(backends) == 1 else {}
        config = {
            "url": f"http://{listen}/mcp",
            "listen": listen,
            "admin": f"127.0.0.1:{free_port()}",
            "audit": str(folder / "audit.jsonl"),
            "issuers": [{"issuer": "local"}],
            "limits": ROOMY,
            "backends": {name: entry | prefix for name, entry in backends.items()},
        }
        (folder / "gateway.yaml").write_text(yaml.safe_dump(config | settings))
        (folder / "policies").mkdir()
        for name in backends:
            self.write_policy(folder / "gateway.yaml", name, policy)
        return folder / "gateway.yaml"

    def write_policy(self, config: Path, backend: str, policy: Json) -> None:
        (config.parent / f"policies/{backend}.yaml").write_text(yaml.safe_dump({"backend": backend} | policy))

    async def serve(
        self, config: Path, cores: list[int] = BRIDGE_CORES, source: Path | None = None
    ) -> Gateway:
        """`source` is a folder with another version of the package."""
        settings = load_settings(config)
        command: list[object] = [GATEWAY, "serve", "-c", config]
        if self._profile:
            command[:0] = [
                sys.executable,
                "-m",
                "cProfile",
                "-o",
                f"{self._profile}-{config.parent.name}.prof",
            ]
        if source:
            command[:0] = ["env", f"PYTHONPATH={source}"]
        began = time.perf_counter()
        process = await self.start(command, settings.admin.port, cores)
        while not await is_ready(settings.admin.port):
            if time.perf_counter() > began + START_SECONDS:
                raise Failure("the gateway did not become ready")
            await asyncio.sleep(0.005)
        return Gateway(process, settings, time.perf_counter() - began)

    async def gateway(self, backend: Json, policy: Json = ALLOW_ALL, **settings: object) -> Gateway:
        return await self.serve(self.configure({"bench": backend}, policy, **settings))

    async def mcp_proxy(self, backend: Json, client_era: str, backend_era: str) -> Bridge:
        """At its fastest: sessions kept, no replay store, and only the endpoint and era in use."""
        port = free_port()
        options = ["--host", "127.0.0.1", "--port", port, "--server", "stream", "--no-eventStore"]
        options += ["--upstreamProtocol", backend_era]
        options += ["--no-modern"] if client_era == "legacy" else []
        command = [MCP_PROXY, *options, "--", backend["command"], *backend["args"]]
        bridge = Bridge(await self.start(command, port), port)
        contender, calls = await bridge.contender(client_era), 0.0
        while calls < NODE_WARM_UP:
            calls += (await contender.measure(0.5))[RATE] * 0.5
        return bridge

    async def fastmcp(self, backends: dict[str, Json], era: str, hidden: tuple[str, ...] = ()) -> Bridge:
        port = free_port()
        plan = encode({"port": port, "era": era, "backends": backends, "hidden": hidden}).decode()
        return Bridge(await self.start([FASTMCP_PYTHON, HERE / "peers/fastmcp_proxy.py", plan], port), port)

    async def nginx(self, backend: Json) -> Bridge:
        folder, port = self.new_folder(), free_port()
        template = Template((HERE / "peers/nginx.conf").read_text())
        address, owner = backend["url"].split("/")[2], f"{folder.owner()} {folder.group()}"
        (folder / "nginx.conf").write_text(template.substitute(port=port, backend=address, owner=owner))
        return Bridge(
            await self.start(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port), port
        )
