"""Works out a child's environment, folders and rules. All of it touches the disk, so it runs in a thread."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Self

from gateway.config.backends import BackendSettings
from gateway.config.sandbox import SandboxSettings
from gateway.config.secrets import named_arguments
from gateway.config.settings import Settings
from gateway.output.redaction.given_secrets import names_with_secrets
from gateway.sandbox.access import TEMPORARY_PREFIX, Access, ProtectedPaths, warn_once
from gateway.sandbox.arguments import Arguments, Named
from gateway.sandbox.confine import READ, WRITE
from gateway.sandbox.keeper import Confinement, Plan
from gateway.sandbox.network.rules import NetworkRules
from gateway.sandbox.network.served import ServedCallers
from gateway.sandbox.network.urls import named_in_urls
from gateway.sandbox.paths import real
from gateway.sandbox.programs import Programs, user_base
from gateway.sandbox.seccomp import udp_descriptors

_INHERITED = "PATH|LANG|LC_[A-Z]+|TZ|USER|LOGNAME"
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_FOR_CONTAINER_TOOLS = "HOME|XDG_RUNTIME_DIR|(DOCKER|CONTAINER[SD]?)_.*"
_PROJECT_RUNNERS = ("npm", "pnpm", "yarn", "bun", "deno", "uv", "poetry", "pipenv")
_SEARCH_PATHS = ("PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH", "CLASSPATH")


class Draft:
    """Builds the `Plan` of one child, step by step.

    It makes the child's temporary folder at once. As a context manager, it removes that folder on an error.
    """

    def __init__(self, name: str, settings: Settings, backend: BackendSettings) -> None:
        self._name = name
        self._settings = settings
        self._backend = backend
        self._confined = is_confined(backend)
        self.cwd = backend.cwd or settings.file.parent
        self.access = Access(
            ProtectedPaths(settings), hides_processes=could_read_secret_arguments(name, settings)
        )
        self.env = {"PATH": os.defpath, **inherited(_INHERITED)}
        self.programs = Programs(self.access, self.env)
        if base := user_base():
            self.env["PYTHONUSERBASE"] = str(base)
            self.access.code(base / "lib")
        self.folder = real(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=self.access.boundary.temporary_root))
        self.access.own(self.folder, WRITE)
        for variable, inner in (("HOME", "home"), ("TMPDIR", "tmp")):
            (self.folder / inner).mkdir()
            self.env[variable] = str(self.folder / inner)
        if runs_containers(backend):
            self.env |= inherited(_FOR_CONTAINER_TOOLS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            shutil.rmtree(self.folder, ignore_errors=True)

    def command(self) -> str:
        return find_command(self._settings, self._backend, self.env)

    def grant_arguments(self, arguments: Arguments) -> None:
        for named in arguments.paths():
            if named.templated or self.access.owns(named.path):
                self._make(named)
            if os.path.isdir(named.path):
                self.access.named(named.path, WRITE)
                self.programs.dependencies(named.path)
            else:
                self.access.named(named.path, READ)
                self.programs.script(named.path)
        for program in arguments.programs():
            self.programs.command(program)
        for search_path in arguments.java_search_paths():
            self._grant_search_path(search_path)
        local = (self.cwd / f"{module}{suffix}" for module in arguments.modules() for suffix in ("", ".py"))
        runner = not {Path(self._backend.command or "").name, *arguments.words}.isdisjoint(_PROJECT_RUNNERS)
        if self._backend.cwd or runner or any(map(os.path.exists, local)):
            self.programs.project(self.cwd)

    def grant_sandbox(self, arguments: Arguments) -> None:
        for named in arguments.read:
            self.access.named(named.path, READ)
        for named in arguments.write:
            self._make(named)
            self.access.named(named.path, WRITE)

    def add_variables(self, env: dict[str, str]) -> None:
        """Sets variables, and grants the files (such as a CA bundle) and module folders that they name."""
        self.env |= env
        for name, value in env.items():
            if name in _SEARCH_PATHS:
                self._grant_search_path(value)
            elif os.path.isabs(value) and (os.path.isfile(value) or name == "SSL_CERT_DIR"):
                self.access.named(Path(value), READ)

    def point_java_at_own_folders(self) -> None:
        """Java ignores TMPDIR and HOME. It would use /tmp and the real home, which a child may not write."""
        if self._confined:
            ours = f'"-Djava.io.tmpdir={self.env["TMPDIR"]}" "-Duser.home={self.env["HOME"]}"'
            # The last of two options counts, so the backend's own win.
            self.env["JAVA_TOOL_OPTIONS"] = f"{ours} {self.env.get('JAVA_TOOL_OPTIONS', '')}".strip()

    def grant_command(self, program: str) -> None:
        self.programs.search_path()
        self.programs.command(program)
        self.programs.script(Path(program))

    def avoid_dotenv(self, argv: list[str]) -> list[str]:
        """Many Python servers load `.env` from their working folder, and crash if they may not open it.

        If there is such a file, the child starts in a folder of links to everything but `.env`. Returns
        `argv` with its relative paths adjusted for that folder.
        """
        folder = self.cwd
        if not self._confined or not os.path.isfile(folder / ".env") or self.access.can_read(folder / ".env"):
            return argv
        self.cwd = self.folder / "work"
        self.cwd.mkdir()
        for name in set(os.listdir(folder)) - {".env"}:
            (self.cwd / name).symlink_to(folder / name)
        self.env.setdefault("PYTHON_DOTENV_DISABLED", "1")
        return [str(folder / word) if re.match(r"\.\.?(/|$)", word) else word for word in argv]

    def plan(self, argv: list[str], sandbox: SandboxSettings, served: ServedCallers | None = None) -> Plan:
        confinement = None
        if self._confined:
            network = NetworkRules(sandbox, named_in_urls(self._backend), served or ServedCallers())
            files = self.access.finished()
            confinement = Confinement(files=files, network=network, udp_descriptors=udp_descriptors())
        return Plan(
            backend=self._name,
            argv=argv,
            env=self.env,
            cwd=self.cwd,
            folder=self.folder,
            confinement=confinement,
            sandbox=sandbox,
        )

    def _grant_search_path(self, search_path: str) -> None:
        for entry in filter(None, search_path.split(os.pathsep)):
            path = self.cwd / entry
            # To Java, `lib/*` means the jars in that folder.
            self.access.code(path.parent if path.name == "*" else path)

    def _make(self, named: Named) -> None:
        """Creates a missing folder. A name with a suffix, such as `{user}.db`, is taken for a file in it."""
        folder = named.path.parent if named.shape.suffix else named.path
        if not os.path.exists(named.path) and self.access.permitted(folder):
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                warn_once(f"cannot make {folder} for a child process: {error.strerror}")


def inherited(names: str) -> dict[str, str]:
    """Returns the gateway's own environment variables whose names match a regular expression."""
    return {name: value for name, value in os.environ.copy().items() if re.fullmatch(names, name)}


def runs_containers(backend: BackendSettings) -> bool:
    """Such a command is not confined: whoever can use a container engine controls the host anyway."""
    return os.path.basename(backend.command or "") in _CONTAINER_TOOLS


def is_confined(backend: BackendSettings) -> bool:
    return bool(backend.command) and backend.sandbox != "off" and not runs_containers(backend)


def could_read_secret_arguments(name: str, settings: Settings) -> bool:
    """Whether a child of this backend would find a secret that is not its own on a command line in /proc."""
    for other, backend in settings.backends.items():
        arguments = list(named_arguments(backend.args))
        if any(part.path for _, value in arguments for part in value.parts):
            return True  # Each caller has a different one.
        if other != name and arguments and not set(names_with_secrets(backend)).isdisjoint(dict(arguments)):
            return True
    return False


def find_command(settings: Settings, backend: BackendSettings, env: dict[str, str]) -> str:
    command = os.path.expanduser(backend.command or "")
    if "/" in command:
        command = str((backend.cwd or settings.file.parent) / command)
    found = shutil.which(command, path=env.get("PATH"))
    if found:
        return str(Path(found).absolute())
    if "/" in command:
        problem = "is not an executable file; correct the path in `command`, or make the file executable"
    else:
        problem = "is not on PATH; install it, or give its full path in `command`"
    raise OSError(f"the command {command!r} {problem}")
