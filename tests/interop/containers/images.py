"""The base images that our files name: the real ones if they can be pulled, and otherwise stand-ins."""

import re

from tests.interop.containers.stand_ins import StandIns
from tests.support.gateway import ROOT

PULL_SECONDS = 45


def bases_of(dockerfile):
    """Leaves out the file's own stages, which have no tag."""
    return re.findall(r"^FROM (\S+:\S+)", dockerfile.read_text(), re.MULTILINE)


def base_images(engine):
    """One pull decides. If that works and a later one fails, the fault may be ours, and the test fails."""
    python = next(image for image in bases_of(ROOT / "Dockerfile") if image.startswith("python:"))
    pull = engine.attempt("timeout", str(PULL_SECONDS), engine.program, "pull", "--quiet", full_name(python))
    if pull.returncode == 0:
        return RealImages(engine)
    cause = pull.stderr.strip() or f"it took over {PULL_SECONDS} s"
    print(f"Using stand-in images, since {python} could not be pulled: {cause}")
    return StandIns(engine)


class RealImages:
    """Has the methods of `StandIns`, and replaces nothing."""

    def __init__(self, engine):
        self._engine = engine

    def replacement_for(self, image):
        return None

    def provide(self, image):
        self._engine.cli("pull", "--quiet", full_name(image))


def full_name(image):
    """As Docker reads a name. Podman assumes no registry."""
    first, slash, _ = image.partition("/")
    if not slash:
        return f"docker.io/library/{image}"
    return image if "." in first else f"docker.io/{image}"
