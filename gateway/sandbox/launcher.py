"""Starts the instances of one stdio backend."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from gateway.base.principal import Principal
from gateway.base.tasks import SingleFlight
from gateway.config.backends import BackendSettings
from gateway.config.settings import Settings
from gateway.protocol.errors import Failure
from gateway.sandbox import confine
from gateway.sandbox.arguments import Arguments, at_home, sandbox_of, with_secrets_read
from gateway.sandbox.folders import data_folder
from gateway.sandbox.host_support import refusal_to_start
from gateway.sandbox.keeper import Plan
from gateway.sandbox.locks import FolderLock
from gateway.sandbox.network.reserved import RESERVED
from gateway.sandbox.network.served import ServedCallers
from gateway.sandbox.packages.fetching import Package, PackageSource
from gateway.sandbox.plans import Draft, could_read_secret_arguments, is_confined
from gateway.sandbox.process import Child, launch


class Launcher:
    """Starts a confined child process for each instance of one backend."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        self._settings = settings
        self.backend = settings.backends[name]
        self._source = PackageSource.of(name, settings, self.backend)
        self._fetches: SingleFlight[Package] = SingleFlight()
        RESERVED.configure(settings)

    def must_hide_more_under(self, settings: Settings) -> bool:
        """Whether that config puts a secret on a command line that this launcher's children can read."""
        if not is_confined(self.backend) or could_read_secret_arguments(self._name, self._settings):
            return False
        return could_read_secret_arguments(self._name, settings)

    def lock_of(self, caller: Principal) -> FolderLock | None:
        """None if the backend has no `{data}`."""
        return FolderLock(self._settings, self._name, caller) if "data" in self.backend.names else None

    async def start(
        self,
        caller: Principal,
        *,
        scratch: bool,
        on_stdout: Callable[[bytes], None],
        on_stderr: Callable[[bytes], None],
        on_exit: Callable[[int], None],
        redact: Callable[[str], str] = str,
        user_secrets: Mapping[str, str] = {},
    ) -> Child:
        """With `scratch`, `{data}` is an empty folder that goes when the child does. Otherwise this
        waits until no other child, of any gateway, has the folder.

        No callback is called before this returns. `on_exit` gets the status as a shell reports it.
        `redact` takes the backend's secrets out of what is logged about it.
        `user_secrets` holds the values of the variables that have a `${user_secret:NAME}`.
        """
        backend = with_secrets_read(self.backend, caller)
        try:
            if is_confined(backend) and (refusal := refusal_to_start()):
                raise OSError(refusal)
            package = await self._fetches.run(None, self._source.get) if self._source else None
            served = ServedCallers(is_shared=backend.isolation == "shared")
            served.add(caller)
            make_plan = partial(self._plan, backend, caller, served, scratch, package, user_secrets)
            lock = None if scratch else self.lock_of(caller)
            held = await lock.acquire() if lock else None
            return await launch(make_plan, on_stdout, on_stderr, on_exit, held, redact)
        except (OSError, ValueError) as error:
            raise Failure(
                "backend_down",
                "The backend could not be started. The gateway's operator can see why.",
                detail=str(error),
            ) from None

    def _plan(
        self,
        backend: BackendSettings,
        caller: Principal,
        served: ServedCallers,
        scratch: bool,
        package: Package | None,
        user_secrets: Mapping[str, str],
    ) -> Plan:
        settings = self._settings
        with Draft(self._name, settings, backend) as draft:
            data = draft.folder / "data" if scratch else data_folder(settings, self._name, caller)
            if "data" in backend.names:
                settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                data.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft.access.own(data, confine.WRITE)
            for name, template in backend.env.items():
                draft.env[name] = user_secrets.get(name) or template.render(caller, str(data))
                # A caller may have chosen their own secret, so it never counts as a path.
                if all(part.kind not in ("file", "user_secret") for part in template.parts):
                    draft.add_variables({name: draft.env[name]})
            argv = [draft.command(), *(at_home(each).render(caller, str(data)) for each in backend.args)]
            if package and self._source:
                argv[: 1 + self._source.length] = package.argv
                draft.access.own(Path(package.folder), confine.READ)
                for program in package.programs:
                    draft.programs.command(program)
                draft.env["PATH"] = f"{os.path.dirname(argv[0])}{os.pathsep}{draft.env['PATH']}"
            arguments = Arguments(settings, backend, caller, str(data))
            draft.grant_arguments(arguments)
            draft.grant_sandbox(arguments)
            draft.grant_command(argv[0])
            if arguments.runs_java:
                draft.point_java_at_own_folders()
            return draft.plan(draft.avoid_dotenv(argv), sandbox_of(backend), served)
