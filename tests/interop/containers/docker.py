"""The developer's own Docker, which may hold other work: even a running stack of this project.

So each run has a project name and image tags of its own, and removes only those. The base images that it
has pulled, and the build cache, stay.
"""

import os
import secrets
import shutil
import subprocess

from tests.interop.containers.engine import Engine

# Compose or docker-compose.yml would read these, and one of them opens ports to other hosts.
OWN_SETTINGS = ("COMPOSE_", "GATEWAY_", "OTEL_", "PUBLIC_ORIGIN", "PUBLISH_ON")


def docker_answers():
    """A daemon on another host does not count, since the stack mounts files of this one."""
    if not shutil.which("docker"):
        return False
    asking = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
    if not subprocess.run(asking, capture_output=True, text=True).stdout.startswith("unix://"):
        return False
    return subprocess.run(["timeout", "20", "docker", "version"], capture_output=True).returncode == 0


class Docker(Engine):
    """Uses the `docker` on PATH, with its plugins for Compose and BuildKit."""

    program = "docker"
    compose_program = ("docker", "compose")

    def __init__(self, folder):
        super().__init__(folder, f"mcp-gateway-test-{secrets.token_hex(4)}")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(OWN_SETTINGS)}

    def start(self):
        """The daemon runs already. This fails, with Docker's own message, if a plugin is missing."""
        self.cli("compose", "version")
        self.cli("buildx", "version")

    def build(self, context, tag, *options):
        self.cli("build", f"--tag={tag}", *options, context)

    def build_service(self, checkout, service):
        checkout.compose("build", service)

    def stop(self):
        listing = ["images", f"--filter=reference={self.tag('*')}", "--format={{.Repository}}:{{.Tag}}"]
        if tags := self.cli(*listing).split():
            self.cli("rmi", *tags)
