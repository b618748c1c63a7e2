"""What the tests need of a container engine. docker.py and podman.py each provide it."""

import contextlib
import json
import subprocess


class Engine:
    """`folder` is for this run. `project` names its containers, networks and volumes, and begins its tags.

    A subclass sets `program`, `compose_program` and `env`. It has the methods `start`, `stop`, `build`
    and `build_service`.
    """

    def __init__(self, folder, project):
        self.folder, self.project = folder, project

    def tag(self, name):
        return f"localhost/{self.project}/{name}"

    def attempt(self, *command):
        """Runs a command where the engine is, and returns how it ended."""
        return subprocess.run(command, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def run(self, *command, check=True):
        done = self.attempt(*command)
        assert done.returncode == 0 or not check, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def cli(self, *arguments, check=True):
        """Runs `docker` or `podman`, for the commands that they have in common."""
        return self.run(self.program, *arguments, check=check)

    def health_of(self, service):
        (container,) = json.loads(self.cli("inspect", self._container(service)))
        return container["State"]["Health"]["Status"]

    def output_of(self, service):
        """Its standard output. Some versions of `compose logs` put terminal escapes before each line."""
        return self.cli("logs", self._container(service))

    def _container(self, service):
        return f"{self.project}-{service}-1"

    def network(self):
        """Within this context, the published ports are on this thread's loopback address."""
        return contextlib.nullcontext()
