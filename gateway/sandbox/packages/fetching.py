"""Fetches the package of an `npx` or `uvx` command once, so that instances can run it without them."""

import asyncio
import logging
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from gateway.base.files import read_or_create, write_private
from gateway.config.backends import BackendSettings
from gateway.config.destinations import ANYWHERE, PUBLIC
from gateway.config.sandbox import SandboxSettings
from gateway.config.settings import Settings
from gateway.sandbox.arguments import Arguments, sandbox_of
from gateway.sandbox.confine import WRITE
from gateway.sandbox.folders import backend_folder, digest
from gateway.sandbox.keeper import Plan
from gateway.sandbox.network.urls import is_proxy_setting, proxy_destinations
from gateway.sandbox.packages.commands import PackageCommand, read_package_command
from gateway.sandbox.packages.first_use import do_without_node, needs_install, npm_projects
from gateway.sandbox.packages.registries import (
    node_prefix,
    npm_ignores_scripts,
    npm_settings,
    proxy_and_ca,
    uv_settings,
)
from gateway.sandbox.paths import real
from gateway.sandbox.plans import Draft, find_command
from gateway.sandbox.process import launch

log = logging.getLogger(__name__)

FETCH_SECONDS = 600
NPM_PROJECT_SECONDS = 120
RECORD_VERSION = 1
MAX_OUTPUT = 2**16
MAX_QUOTED_ERROR = 4000

# Progress, and the path of a log that is deleted with the failed download.
_NOISE = re.compile(r"npm (warn|notice)|npm (error|ERR!)( A complete log.*| *$)|Download(ing|ed) ")

_QUIET_NPM = {f"npm_config_{name}": "false" for name in ("update_notifier", "audit", "fund")}

# A registry may be at any address, and may redirect to any other.
_DOWNLOAD_SANDBOX = SandboxSettings(network=ANYWHERE)

# npx runs the command that it chose through this, which reports the command in place of running it.
_NPM_SHELL = b"""#!/bin/sh
[ "$npm_lifecycle_event" = npx ] || exec /bin/sh "$@"
printf '\\0%s\\0%s' "$PATH" "$2"
"""


class Package(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record of a fetch that is kept in the data folder."""

    version: int
    folder: str
    argv: list[str]
    """Takes the place of the runner, its options and the package's name."""
    programs: tuple[str, ...] = ()
    """Other programs on PATH that it runs. They are worked out at each start, and are not stored."""


class PackageSource:
    """Gets the package of one backend: from the data folder, or else from its registry."""

    def __init__(
        self, name: str, settings: Settings, backend: BackendSettings, command: PackageCommand
    ) -> None:
        self._settings, self._backend, self._command = settings, backend, command
        self._name = name
        self._tool = command.runner
        self._root = settings.data_dir / "packages" / backend_folder(name)
        self.length = command.length
        """How many of the backend's arguments are for the runner."""
        self._words = _words_of(backend)[: self.length]

    @classmethod
    def of(cls, name: str, settings: Settings, backend: BackendSettings) -> "PackageSource | None":
        """Returns None for a backend whose command fetches no package."""
        command = package_command_of(backend)
        return cls(name, settings, backend, command) if command else None

    async def get(self) -> Package:
        """Returns the package, ready to run. Raises OSError or ValueError with the cause."""
        package = await self._get_fetched()
        if self._tool == "npx":
            return package
        projects = await asyncio.to_thread(npm_projects, Path(package.argv[0]).parent.parent)
        for project in projects:
            if await asyncio.to_thread(needs_install, project):
                await self._install_npm_project(project)
        return msgspec.structs.replace(package, programs=("node", "npm")) if projects else package

    async def _get_fetched(self) -> Package:
        if any(word.names for word in self._backend.args[: self.length]):
            raise ValueError("a package's name and its runner's options cannot depend on the caller")
        record, package = await asyncio.to_thread(self._look_up)
        if package:
            return package
        folder = Path(await asyncio.to_thread(tempfile.mkdtemp, dir=self._root))
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                argv = await (self._fetch_npx(folder) if self._tool == "npx" else self._fetch_uvx(folder))
            fetched = msgspec.json.encode(Package(RECORD_VERSION, str(folder), argv))
            # Another process with the same data folder may have been quicker.
            package = _decode(await asyncio.to_thread(read_or_create, record, lambda: fetched))
            return package
        except TimeoutError:
            raise OSError(f"the package was not fetched within {FETCH_SECONDS} seconds") from None
        finally:
            if not package or package.folder != str(folder):
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _look_up(self) -> tuple[Path, Package | None]:
        self._settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Compiled modules fit one Node, and a runner lies where its Node does.
        runner = real(find_command(self._settings, self._backend, self._static_env()))
        key = repr((str(runner), str(self._root), str(self._backend.cwd), self._words))
        record = self._root / f"{digest(key)}.json"
        with suppress(FileNotFoundError):
            package = _decode(record.read_bytes())
            program = Path(package.argv[0])
            needed = [program, program.with_name("python")] if self._tool == "uvx" else [program]
            if package.version == RECORD_VERSION and all(map(os.path.exists, needed)):
                return record, package
            record.unlink()
        return record, None

    async def _fetch_npx(self, folder: Path) -> list[str]:
        shell = folder / "shell"
        await asyncio.to_thread(write_private, shell, _NPM_SHELL)
        shell.chmod(0o700)
        env = _QUIET_NPM | {
            "npm_config_yes": "true",
            # They run afterwards, without the registry's credentials.
            "npm_config_ignore_scripts": "true",
            "npm_config_cache": str(folder),
            "npm_config_script_shell": str(shell),
            "npm_config_omit_lockfile_registry_resolved": "true",
        }
        output = await _run(lambda: self._plan_download(folder, self._words, env))
        search_path, _, line = output.partition("\0")[2].partition("\0")
        argv = _locate(shlex.split(line), search_path)
        for downloads in ("_cacache", "_logs"):
            await asyncio.to_thread(shutil.rmtree, folder / downloads, ignore_errors=True)
        for lock in folder.glob("_npx/*/package-lock.json"):
            if b'"hasInstallScript"' in await asyncio.to_thread(lock.read_bytes):
                await _run(partial(self._plan_install_scripts, lock.parent, _QUIET_NPM))
        return argv

    async def _fetch_uvx(self, folder: Path) -> list[str]:
        options, program = list(self._command.options), self._command.program
        if not program:
            raise ValueError("the command names no package")
        if not self._command.values_of("--from"):
            if not program.startswith("python@") and program != "python":
                options += ["--from", program]
            program = re.split(r"[^\w.-]", program)[0]
        env = {"UV_CACHE_DIR": str(folder / "uv"), "UV_PYTHON_INSTALL_DIR": str(folder / "python")}
        # Instances cannot write compiled files, and would compile every module at each start.
        env |= {"UV_COMPILE_BYTECODE": "1", "UV_NO_CACHE": "0"}
        report = ["python", "-I", "-S", "-c", "import os; print(end=os.environ['PATH'])"]
        search_path = await _run(lambda: self._plan_download(folder, [*options, *report], env))
        return _locate([program], search_path.partition(os.pathsep)[0])

    async def _install_npm_project(self, project: Path) -> None:
        """Installs in a folder of its own and then moves the result, so that no instance sees half of it."""
        folder = Path(await asyncio.to_thread(tempfile.mkdtemp, dir=self._root))
        try:
            manifest = partial(shutil.copy, project / "package.json", folder, follow_symlinks=False)
            await asyncio.to_thread(manifest)
            async with asyncio.timeout(NPM_PROJECT_SECONDS):
                await _run(partial(self._plan_npm_install, folder))
            await asyncio.to_thread(os.rename, folder / "node_modules", project / "node_modules")
        except OSError as error:
            # Another process with the same data folder may have been quicker.
            if await asyncio.to_thread(needs_install, project):
                log.info(
                    "the optional Node part of %s could not be installed, so it will work without that: %s",
                    project.parent.name,
                    str(error) or "npm is too slow",
                )
                await asyncio.to_thread(do_without_node, project)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _plan_npm_install(self, folder: Path) -> Plan:
        with Draft(self._name, self._settings, self._backend) as draft:
            draft.access.own(folder, WRITE)
            draft.cwd = folder
            draft.add_variables(proxy_and_ca() | self._static_env())
            own = {"npm_config_cache": str(folder / "cache"), "npm_config_fetch_retries": "0"}
            draft.add_variables(npm_settings(draft) | self._static_env() | _QUIET_NPM | own)
            npm = shutil.which("npm", path=draft.env["PATH"])
            if not npm:
                raise OSError("npm is not on PATH; install Node, which brings it")
            draft.grant_command(npm)
            # With --engine-strict, npm fails here if this Node is too old, and not in a user's call.
            options = ["--ignore-scripts", "--no-package-lock", "--engine-strict"]
            return draft.plan([npm, "install", *options], _DOWNLOAD_SANDBOX)

    def _plan_download(self, folder: Path, words: list[str], env: dict[str, str]) -> Plan:
        backend = msgspec.structs.replace(self._backend, args=self._backend.args[: self.length])
        with Draft(self._name, self._settings, self._backend) as draft:
            draft.access.own(folder, WRITE)
            draft.add_variables(proxy_and_ca() | self._static_env())
            registry = npm_settings(draft) if self._tool == "npx" else uv_settings(draft)
            draft.add_variables(registry | self._static_env() | env)
            draft.grant_arguments(Arguments(self._settings, backend))
            draft.programs.dependencies(draft.cwd)
            draft.grant_command(runner := draft.command())
            return draft.plan([runner, *words], _DOWNLOAD_SANDBOX)

    def _plan_install_scripts(self, folder: Path, env: dict[str, str]) -> Plan:
        with Draft(self._name, self._settings, self._backend) as draft:
            draft.access.own(folder, WRITE)
            draft.add_variables(proxy_and_ca() | self._static_env() | env)
            if npm_ignores_scripts(draft):
                draft.env["npm_config_ignore_scripts"] = "true"
            draft.cwd = folder
            draft.programs.command("python3")  # For node-gyp, as are the headers.
            draft.access.code(node_prefix(draft) / "include")
            draft.grant_command(npm := str(Path(draft.command()).with_name("npm")))
            return draft.plan([npm, "rebuild"], self._install_script_sandbox())

    def _install_script_sandbox(self) -> SandboxSettings:
        """Install scripts are the package's own code, so they get no private address but the proxy's."""
        values = (value for name, value in proxy_and_ca().items() if is_proxy_setting(name))
        proxies = [proxy for value in values for proxy in proxy_destinations(value)]
        own = sandbox_of(self._backend).destinations
        return _DOWNLOAD_SANDBOX if ANYWHERE in own else SandboxSettings(network=(PUBLIC, *own, *proxies))

    def _static_env(self) -> dict[str, str]:
        return {name: value.render() for name, value in self._backend.env.items() if not value.names}


def package_command_of(backend: BackendSettings) -> PackageCommand | None:
    """Returns None unless the backend is run by `npx` or `uvx`."""
    return read_package_command(backend.command or "", _words_of(backend))


def _words_of(backend: BackendSettings) -> list[str]:
    return [str(word) if word.names else word.render() for word in backend.args]


async def _run(make_plan: Callable[[], Plan]) -> str:
    """The output of a process that has to succeed."""
    output, errors = bytearray(), bytearray()
    exited: asyncio.Queue[int] = asyncio.Queue()
    child = await launch(make_plan, partial(_keep_end, output), partial(_keep_end, errors), exited.put_nowait)
    try:
        status = await exited.get()
    finally:
        await child.stop()
    if status:
        cause = quote_errors(errors.decode(errors="replace"))
        raise OSError(f"fetching the package failed with status {status}: {cause}")
    return os.fsdecode(bytes(output))


def quote_errors(text: str) -> str:
    """Returns a runner's standard error as one line. If it is very long, words in its middle are left out."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if not _NOISE.match(line)] or lines
    quoted = " ".join(" ".join(re.sub(r"^npm (error|ERR!) ", "", line) for line in lines).split())
    if len(quoted) <= MAX_QUOTED_ERROR:
        return quoted
    half = MAX_QUOTED_ERROR // 2
    return f"{quoted[:half].rpartition(' ')[0]} [...] {quoted[-half:].partition(' ')[2]}"


def _keep_end(kept: bytearray, more: bytes) -> None:
    kept += more
    del kept[:-MAX_OUTPUT]


def _locate(argv: list[str], search_path: str) -> list[str]:
    program = argv and shutil.which(argv[0], path=search_path)
    if not program:
        raise OSError(f"the package has no program called {argv[0]}" if argv else "npx named no program")
    return [program, *argv[1:]]


def _decode(record: bytes) -> Package:
    return msgspec.json.decode(record, type=Package)
