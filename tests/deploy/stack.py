"""Runs the services of docker-compose.yml as plain processes, from the files that it mounts.

Only paths and addresses are replaced: each mount becomes a folder, and each address one on loopback.
"""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress

import psutil
import yaml

from tests.deploy.image import Image, substitute
from tests.support.gateway import ROOT
from tests.support.waiting import free_port

REPLICAS = {"gateway": "127.0.0.1", "gateway-2": "127.0.0.2"}
PROFILES = ("tls", "keycloak", "grafana")


def compose_config(*profiles, **variables):
    """With these variables in place of the checkout's own .env."""
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        file.writelines(f"{name}={value}\n" for name, value in variables.items())
        command = [
            "docker-compose",
            "--env-file",
            file.name,
            *(f"--profile={name}" for name in profiles),
            "config",
        ]
        env = {"PATH": os.environ["PATH"], "DOCKER_HOST": "unix:///dev/null"}
        return yaml.safe_load(subprocess.check_output(command, cwd=ROOT, env=env))


def mounts(service):
    """Source, target and whether it is writable. Compose's versions print them differently."""
    for mount in service.get("volumes", ()):
        if isinstance(mount, str):
            source, target, mode = mount.split(":")
            yield source, target, mode == "rw"
        else:
            yield mount["source"], mount["target"], not mount.get("read_only")


class Stack:
    def __init__(self, root):
        self.root, self.processes = root, {}
        self.image = Image(root / "image")
        self.services = compose_config("tls")["services"]
        names = ("mcp", "admin", "redis", "prometheus", "http", "caddy", "nginx", "keycloak")
        self.ports = ports = {name: free_port() for name in names}
        self._addresses = {
            **{f"{name}:8080": f"{host}:{ports['mcp']}" for name, host in REPLICAS.items()},
            **{f"{name}:9464": f"{host}:{ports['admin']}" for name, host in REPLICAS.items()},
            "10.0.0.1:8080": f"127.0.0.1:{ports['mcp']}",
            "10.0.0.2:8080": f"127.0.0.2:{ports['mcp']}",
            "redis:6379": f"127.0.0.1:{ports['redis']}",
            "http://keycloak.localhost:8080": f"http://127.0.0.1:{ports['keycloak']}",
            "listen 443": f"listen 127.0.0.1:{ports['nginx']}",
            "0.0.0.0:8080": f"HOST:{ports['mcp']}",
            "0.0.0.0": "HOST",
            "127.0.0.1:9464": f"HOST:{ports['admin']}",
            "9464": ports["admin"],
            "6379": ports["redis"],
            "9090": ports["prometheus"],
            "8000": ports["http"],
            "8443": ports["caddy"],
        }
        for name in ("setup", "redis", "prometheus", "caddy", *REPLICAS):
            self._lay_out(name, self.services[name])

    def path(self, name, target):
        return self.root / name / target.lstrip("/")

    def localized(self, name, text):
        targets = [target for _, target, _ in mounts(self.services.get(name, {}))]
        paths = {target: self.path(name, target) for target in (*targets, "/etc/nginx")}
        host = REPLICAS.get(name, "127.0.0.1")
        addresses = {old: str(new).replace("HOST", host) for old, new in self._addresses.items()}
        return substitute(text, paths | addresses)

    def _lay_out(self, name, service):
        for source, target, _ in mounts(service):
            place = self.path(name, target)
            place.parent.mkdir(parents=True, exist_ok=True)
            if source.startswith("/"):
                self.mount(name, ROOT / source, place)
            else:
                (self.root / "volumes" / source).mkdir(parents=True, exist_ok=True)
                place.symlink_to(self.root / "volumes" / source)
        if name in REPLICAS:
            self.path(name, "/tmp").mkdir()
            for writable in ("/tmp", "/var/lib/mcp-gateway"):
                self.path(name, writable).chmod(0o1777)

    def mount(self, name, source, place):
        for file in filter(os.path.isfile, (source, *source.rglob("*"))):
            copy = place / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(self.localized(name, file.read_text()))

    def _within(self, name, command):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.root / name)}
        env |= self.services.get(name, {}).get("environment", {})
        folder = self.root / name
        if name in REPLICAS:
            env |= {"PATH": self.image.path, "TMPDIR": str(self.path(name, "/tmp"))}
            folder = self.path(name, self.image.settings["WORKDIR"])
        return {"args": [self.localized(name, str(word)) for word in command], "env": env, "cwd": folder}

    def execute(self, name, *command):
        """As `docker compose exec`."""
        command = [*self.image.user, *command] if name in REPLICAS else command
        return subprocess.run(**self._within(name, command), capture_output=True, text=True, timeout=60)

    def is_healthy(self, name):
        if name in REPLICAS:
            return self.execute(name, *self.image.health_check).returncode == 0
        _, check = self.services[name]["healthcheck"]["test"]
        return self.execute(name, "sh", "-c", check.replace("$$", "$")).returncode == 0

    def start(self, name, *program):
        if name in REPLICAS:
            program = (*self.image.entry_point, *self.image.command)
        command = [*program, *self.services.get(name, {}).get("command", ())]
        with open(self.root / f"{name}.log", "a") as log:
            self.processes[name] = subprocess.Popen(**self._within(name, command), stdout=log, stderr=log)
        return self.processes[name]

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def audit_lines(self, name):
        return [json.loads(line) for line in self.log(name).split("\n")[:-1] if line.startswith("{")]

    def close(self):
        for name, process in self.processes.items():
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for each in (parent, *parent.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()
            print(f"--- {name}\n{self.log(name)[-3000:]}")
        shutil.rmtree(self.root, ignore_errors=True)
