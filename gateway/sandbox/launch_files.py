"""Looks at the files that a backend is started from, which costs far less than starting it."""

import os
import re
from pathlib import Path

from gateway.config.settings import Settings
from gateway.sandbox.arguments import Arguments
from gateway.sandbox.packages.fetching import package_command_of
from gateway.sandbox.paths import links, real
from gateway.sandbox.plans import find_command

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".php", ".jar", ".dll")
_INTERPRETER = re.compile(r"python[0-9.]*|node|tsx|sh|bash|ruby|php|dotnet")


def last_change(settings: Settings, name: str) -> float:
    """Returns when a stdio backend's program or script was last changed, replaced or removed.

    Raises OSError with the cause if it plainly cannot start. It reads the disk, so it belongs in a thread.
    """
    backend = settings.backends[name]
    if backend.cwd and not backend.cwd.is_dir():
        raise OSError(f"its `cwd`, {backend.cwd}, is not a folder")
    search_path = backend.env.get("PATH")
    if search_path and search_path.names:
        return 0  # Each caller may have another program.
    files = [Path(find_command(settings, backend, {"PATH": search_path.render()} if search_path else {}))]
    if not package_command_of(backend):  # A package's name may end in .js.
        arguments = Arguments(settings, backend)
        scripts = [each.path for each in arguments.paths() if not each.templated]
        scripts = [path for path in scripts if path.suffix in _SCRIPT_SUFFIXES]
        # Any other argument could be a file that the server makes, or one inside a container.
        runs_script = scripts and _INTERPRETER.fullmatch(files[0].name)
        if runs_script and scripts[0] == arguments.cwd / arguments.words[0] and not scripts[0].exists():
            raise OSError(f"its script {scripts[0]} is missing")
        files += scripts
    return max(_changed_at(path) for file in files for path in (file, *links(file), real(file)))


def _changed_at(path: Path) -> float:
    """Removing a file changes the folder that held it."""
    return next(each for each in (path, *path.parents) if os.path.lexists(each)).lstat().st_ctime
