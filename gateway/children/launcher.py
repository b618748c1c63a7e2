"""Starts the instances of one stdio backend."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gateway.base.principal import Principal
from gateway.base.tasks import SingleFlight
from gateway.children import confine
from gateway.children.arguments import Arguments, at_home, sandbox_of, with_secrets_read
from gateway.children.folders import data_folder
from gateway.children.keeper import Plan
from gateway.children.packages import Package, PackageSource
from gateway.children.plans import Draft, runs_containers
from gateway.children.process import Child, launch
from gateway.children.seccomp import can_filter
from gateway.config.backends import BackendSettings
from gateway.config.settings import Settings
from gateway.protocol.errors import Failure

__all__ = ["Child", "Launcher", "confinement_warning"]


class Launcher:
    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        self._settings = settings
        self._backend = settings.backends[name]
        self._source = PackageSource.of(name, settings, self._backend)
        self._fetches: SingleFlight[Package] = SingleFlight()

    async def start(
        self,
        caller: Principal,
        *,
        scratch: bool,
        on_stdout: Callable[[bytes], None],
        on_stderr: Callable[[bytes], None],
        on_exit: Callable[[int], None],
    ) -> Child:
        """With `scratch`, `{data}` is an empty folder that goes when the child does.

        No callback is called before this returns. `on_exit` gets the status as a shell reports it.
        """
        backend = with_secrets_read(self._backend, caller)
        try:
            package = await self._fetches.run(None, self._source.get) if self._source else None
            make_plan = partial(self._plan, backend, caller, scratch, package)
            return await launch(make_plan, on_stdout, on_stderr, on_exit)
        except (OSError, ValueError) as error:
            raise Failure("backend_down", "The backend could not be started.", detail=str(error)) from None

    def _plan(
        self, backend: BackendSettings, caller: Principal, scratch: bool, package: Package | None
    ) -> Plan:
        settings = self._settings
        with Draft(settings, backend) as draft:
            data = draft.folder / "data" if scratch else data_folder(settings, self._name, caller)
            if "data" in backend.names:
                settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                data.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft.access.own(data, confine.WRITE)
            for name, template in backend.env.items():
                draft.env[name] = template.render(caller, str(data))
                # A caller may have chosen their own secret, so it never counts as a path.
                if all(part.kind != "file" for part in template.parts):
                    draft.add_variables({name: draft.env[name]})
            argv = [draft.command(), *(at_home(each).render(caller, str(data)) for each in backend.args)]
            if package and self._source:
                argv[: 1 + self._source.length] = package.argv
                draft.access.own(Path(package.folder), confine.READ)
                draft.env["PATH"] = f"{os.path.dirname(argv[0])}{os.pathsep}{draft.env['PATH']}"
            arguments = Arguments(settings, backend, caller, str(data))
            draft.grant_arguments(arguments)
            draft.grant_sandbox(arguments)
            draft.grant_command(argv[0])
            return draft.plan(draft.avoid_dotenv(argv), sandbox_of(backend))


def confinement_warning(settings: Settings) -> str | None:
    """What is not confined on this host, although the config does not opt out."""
    backends = {
        name: each for name, each in settings.backends.items() if each.command and each.sandbox != "off"
    }
    containers = [name for name, backend in backends.items() if runs_containers(backend)]
    ports = [sandbox_of(backend).ports for name, backend in backends.items() if name not in containers]
    problems = _platform_gaps(ports) if ports else []
    if containers:
        problems.append(
            f"only the container engine confines {', '.join(containers)}; `sandbox` has no effect"
        )
    return "; ".join(problems) or None


def _platform_gaps(ports: list[tuple[int, ...] | None]) -> list[str]:
    version = confine.landlock_version()
    if not version:
        return [
            f"child processes are NOT confined, as this {sys.platform} host has no Landlock: "
            "they can read the gateway's config and keys, and each other's files"
        ]
    # Without the filter, even `network: false` is left to Landlock.
    by_port = any(ports) or (() in ports and not can_filter())
    gaps = {
        "empty any file of the gateway's user (Linux 6.2 stops that)": version < confine.TRUNCATE_VERSION,
        "connect to any TCP port (Linux 6.7 stops that)": by_port and version < confine.TCP_VERSION,
        "send signals to the gateway (Linux 6.12 stops that)": version < confine.SCOPES_VERSION,
        "connect to Unix sockets, such as Docker's (Linux 7.1 stops that)": version < confine.UNIX_VERSION,
        "send UDP to any port (Linux 7.2 stops that)": by_port and version < confine.UDP_VERSION,
        "make any system call, as there is no filter for this processor": not can_filter(),
        "escape their limits and outlive their instance, as /proc lists no children": not os.path.exists(
            "/proc/thread-self/children"
        ),
    }
    return [f"on this host, child processes can {gap}" for gap, is_open in gaps.items() if is_open]
