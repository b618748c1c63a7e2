"""A copy of the checkout, in which docker-compose.yml is built and run as its user would.

The Dockerfiles and docker-compose.yml stay as they are. An override file beside them gives the images tags of
this run, moves the published ports to free ones, and names the stand-in images if there are any.
"""

import json
import re
import shlex
import shutil
import socket
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import yaml

from tests.interop.containers.images import bases_of
from tests.support.gateway import ROOT
from tests.support.released import RELEASE
from tests.support.waiting import free_port

DEPLOYED = ["Dockerfile", ".dockerignore", "docker-compose.yml", "pyproject.toml", "README.md", "LICENSE"]
DEPLOYED += ["deploy", "gateway", "requirements", "schemas"]


class MovedPorts(aiohttp.abc.AbstractResolver):
    """Moves each published port to a free one, and sends clients there when they use the manual's URLs."""

    def __init__(self):
        self.moved = defaultdict(free_port)

    async def resolve(self, host, port=0, family=socket.AF_INET):
        assert host == "localhost" and port in self.moved, f"The stack does not publish {host}:{port}."
        place = {"host": "127.0.0.1", "port": self.moved[port]}
        return [place | {"hostname": host, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


class Checkout:
    """All checkouts have the engine's project name, so they share its volumes."""

    def __init__(self, engine, images, ports, folder, release=False):
        self.engine, self.folder, self._images, self._ports = engine, folder, images, ports
        self.config_folder = folder / "deploy" / "compose" / "gateway"
        place = [f"--project-name={engine.project}", f"--project-directory={folder}"]
        self._compose = [*engine.compose_program, *place]
        folder.mkdir()
        if release:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, *DEPLOYED])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            # That release asks for a logging driver that Podman lacks.
            file = folder / "docker-compose.yml"
            file.write_text(file.read_text().replace("driver: local", "driver: json-file"))
        else:
            # Not what Git ignores, such as a developer's own secrets.
            listing = ["git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard", *DEPLOYED]
            for name in subprocess.check_output(listing, text=True).splitlines():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name)
        self._as_written = self.services()
        overrides = {name: self._override(name, service) for name, service in self._as_written.items()}
        # Without the tag, Compose would add these ports to those of docker-compose.yml.
        text = json.dumps({"services": overrides}, indent=1).replace('"ports":', '"ports": !override')
        (folder / "docker-compose.override.yml").write_text(text)

    def _override(self, name, service):
        override = {"pull_policy": "never"}  # `build` has got the image.
        if "build" in service:
            contexts = {}
            for base in _bases(service):
                if stand_in := self._images.replacement_for(base):
                    contexts[base] = f"docker-image://{stand_in}"
            override["build"] = {"additional_contexts": contexts}
            # Both replicas get one tag, so that their image is built once.
            override["image"] = self.engine.tag(f"{name.removesuffix('-2')}:{self.folder.name}")
        elif stand_in := self._images.replacement_for(service["image"]):
            override["image"] = stand_in
        if "ports" in service:
            override["ports"] = [
                f"{port['host_ip']}:{self._ports.moved[int(port['published'])]}:{port['target']}"
                for port in service["ports"]
            ]
        return override

    def compose(self, *arguments, check=True):
        return self.engine.run(*self._compose, *arguments, check=check)

    def follow(self, heading):
        """Runs the first commands under a heading of docs/compose.md, and returns their output."""
        section = (ROOT / "docs" / "compose.md").read_text().split(f"# {heading}\n")[1]
        commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
        commands = commands.replace("docker compose", shlex.join(self._compose))
        return self.engine.run("bash", "-ec", f"cd {shlex.quote(str(self.folder))}\n{commands}")

    def services(self):
        return yaml.safe_load(self.compose("--profile=*", "config"))["services"]

    def build(self, *names):
        """Gets the image of each of these services."""
        bases = {base for name in names for base in _bases(self._as_written[name])}
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(self._images.provide, bases))
        for name in names:
            if "build" in self._as_written[name]:
                self.engine.build_service(self, name)

    def up(self, *arguments):
        self.compose(*arguments, "up", "--detach")

    def execute(self, service, *command):
        return self.compose("exec", "-T", service, *command).strip()

    def is_healthy(self, service):
        return self.engine.health_of(service) == "healthy"

    def audit_lines(self, service):
        return [json.loads(line) for line in self.engine.output_of(service).splitlines()]

    def edit_config(self, edit):
        file = self.config_folder / "gateway.yaml"
        file.write_text(edit(file.read_text()))

    def add_backend(self, name, entry):
        """With a policy that allows all of its tools. `backends` is the config's last section."""
        policy = {"backend": name, "tools": {"*": "allow"}}
        (self.config_folder / "policies" / f"{name}.yaml").write_text(json.dumps(policy))
        self.edit_config(lambda text: f"{text}  {name}: {json.dumps(entry)}\n")


def _bases(service):
    if "build" in service:
        return bases_of(Path(service["build"]["context"], "Dockerfile"))
    return [service["image"]]
