"""Carries out the Dockerfile with no container engine, in a folder that stands for the image's root."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.gateway import ROOT


def substitute(text, replacements):
    """Whole paths and addresses only, each in one pass."""
    choices = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(rf"(?<![\w./-])(?:{choices})(?![\w-])", lambda match: str(replacements[match[0]]), text)


def stages():
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            steps = found[rest.partition(" AS ")[2]] = []
        elif word.isupper():
            steps.append((word, rest))
    return found


def as_user(user):
    """What compose asks for: no capabilities and no way to gain any. Only root has any to give up."""
    uid, gid = user.split(":")
    dropping = [f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--bounding-set=-all"]
    return ["setpriv", "--no-new-privs", *(dropping if os.geteuid() == 0 else [])]


class Image:
    """The stage `gateway`. This host stands in for the base image, and for the step that runs apt."""

    def __init__(self, root):
        self.root, self.settings = root, dict(stages()["gateway"])
        self.user = as_user(self.settings["USER"])
        self.paths = {path: root / path[1:] for path in ("/src", "/opt/mcp-gateway")}
        base = root / "bin"
        base.mkdir(parents=True)
        (base / "python3").symlink_to(self._python())
        (base / "uv").symlink_to(Path(sys.executable).with_name("uv"))
        self._build(os.environ | {"PATH": f"{base}:{os.defpath}"})
        shutil.rmtree(self.paths["/src"])
        self.path = substitute(self.settings["ENV"].removeprefix("PATH="), self.paths).replace(
            "$PATH", os.defpath
        )
        init, separator, *command = json.loads(self.settings["ENTRYPOINT"])
        self.entry_point = [shutil.which(init), separator, *self.user, *command]
        self.command = json.loads(self.settings["CMD"])
        self.health_check = json.loads(self.settings["HEALTHCHECK"].partition("CMD")[2])

    def _python(self):
        for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
            check = (
                "import os, sys, venv; assert sys.version_info >= (3, 11) and os.access(sys.executable, 5)"
            )
            if subprocess.run([*self.user, python, "-I", "-c", check], capture_output=True).returncode == 0:
                return python
        raise AssertionError("These tests need a Python, 3.11 or later, that every user may run.")

    def _build(self, env):
        admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
        for word, rest in stages()["build"]:
            if word in ("ARG", "ENV"):
                env.update([rest.split("=")])
            elif word == "WORKDIR":
                folder = self.paths[rest]
                folder.mkdir()
            elif word == "RUN":
                subprocess.run(
                    substitute(rest, self.paths), shell=True, check=True, cwd=folder, env=env, umask=0o22
                )
            elif not rest.startswith("--from=uv "):
                assert word == "COPY"
                *sources, target = rest.split()
                assert set(sources) <= set(admitted)
                for source in sources:
                    copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                    copy(ROOT / source, folder / target)
