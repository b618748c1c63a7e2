"""Base images made from Debian's and conda-forge's packages, for a machine that can pull no image.

Each has the real image's paths, user and entry point, as far as our files rely on them.
"""

import hashlib
import os
import re
import shutil
import ssl
import sys
import tempfile
import textwrap
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from tests.interop.containers.podman import debian_files
from tests.interop.installing import conda_packages, install
from tests.interop.keycloak import keycloak_files

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
TRUST = f"COPY bundle.pem {BUNDLE}\nENV SSL_CERT_FILE={BUNDLE} NODE_EXTRA_CA_CERTS={BUNDLE}"

# By the real image's name without its tag. `COPY --from=NAME` reads the folder of that name in FOLDERS.
RECIPES = {
    "python": "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin",
    "ghcr.io/astral-sh/uv": "COPY --from=venv uv uvx /",
    # conda-forge's node needs its own libraries, so it goes where the Dockerfile will copy them too.
    "node": """
        COPY --from=node . /usr/local/lib/node_modules/.runtime
        RUN cd /usr/local && mv lib/node_modules/.runtime/lib/node_modules/npm lib/node_modules \\
            && ln -s ../lib/node_modules/.runtime/bin/node bin/node \\
            && ln -s ../lib/node_modules/npm/bin/npm-cli.js bin/npm \\
            && ln -s ../lib/node_modules/npm/bin/npx-cli.js bin/npx \\
            && sed -i '1s|.*|#!/usr/bin/env node|' lib/node_modules/npm/bin/np?-cli.js
    """,
    "alpine": """
        COPY --from=debian programs/bin/busybox /busybox/
        RUN /busybox/busybox --install -s /busybox
        ENV PATH=/busybox
    """,
    "redis": """
        COPY --from=redis . /opt/redis
        RUN useradd --uid 999 redis && install -d -o redis -g redis /data
        ENV PATH=/opt/redis/bin:/usr/bin
        WORKDIR /data
    """,
    "caddy": """
        COPY --from=caddy bin/caddy /usr/bin/
        RUN install -d -m 1777 /data/caddy /config/caddy
        ENV XDG_DATA_HOME=/data XDG_CONFIG_HOME=/config
    """,
    "prom/prometheus": """
        COPY --from=prometheus bin/prometheus /usr/bin/
        RUN install -d -o nobody /prometheus
        USER nobody
        WORKDIR /prometheus
        ENTRYPOINT ["/usr/bin/prometheus"]
    """,
    "quay.io/keycloak/keycloak": """
        COPY --from=java . /opt/java
        COPY --from=keycloak --chown=1000:0 . /opt/keycloak
        RUN useradd --uid 1000 --gid 0 --home-dir /opt/keycloak keycloak && rm -rf /opt/keycloak/data
        ENV JAVA_HOME=/opt/java JAVA_OPTS_APPEND=-XX:TieredStopAtLevel=1
        USER 1000
    """,
}


def _java():
    home = Path(shutil.which("java")).resolve().parents[1]
    # Debian's JDK has links into /etc, and some that lead nowhere.
    copy = f"cp -RL {home} jdk; rm -rf jdk/jmods jdk/docs jdk/legal; test -x jdk/bin/java"
    return install("container-java", ["sh", "-c", copy]) / "jdk"


FOLDERS = {
    "venv": lambda: Path(sys.executable).parent,
    "debian": debian_files,
    "node": lambda: conda_packages("container-node", "nodejs=22"),
    "redis": lambda: conda_packages("container-redis", "redis-server"),
    "caddy": lambda: conda_packages("container-caddy", "caddy"),
    "prometheus": lambda: conda_packages("container-prometheus", "prometheus"),
    "java": _java,
    "keycloak": keycloak_files,
}


class StandIns:
    """Builds each image once. Its tag is a digest of its recipe, and never a real image's name."""

    def __init__(self, engine):
        if os.geteuid() != 0:
            pytest.fail("No image can be pulled, and making stand-ins needs root.", pytrace=False)
        self._engine = engine
        self._locks = defaultdict(threading.Lock)
        archive = debian_files() / "debian.tar"
        debian = engine.tag(f"stand-in:debian-{archive.stat().st_mtime_ns}")
        if not self._exists(debian):
            engine.cli("import", archive, debian)
        # The images trust what this machine trusts, which may reach the registries through a proxy.
        self._bundle = Path(ssl.get_default_verify_paths().cafile).read_text()
        dockerfile = f"FROM {debian}\n{TRUST}"
        self._build(dockerfile)
        self._base = self._tag(dockerfile)

    def replacement_for(self, image):
        """Takes a name as our files have it, such as redis:8.10-alpine. Grafana has no stand-in."""
        if image.rpartition(":")[0] not in RECIPES:
            return None
        return self._tag(self._dockerfile(image))

    def provide(self, image):
        self._build(self._dockerfile(image))

    def _dockerfile(self, image):
        return f"FROM {self._base}\n{textwrap.dedent(RECIPES[image.rpartition(':')[0]])}"

    def _tag(self, dockerfile):
        digest = hashlib.sha256((dockerfile + self._bundle).encode()).hexdigest()[:16]
        return self._engine.tag(f"stand-in:{digest}")

    def _exists(self, tag):
        return bool(self._engine.cli("images", "--quiet", tag, check=False))

    def _build(self, dockerfile):
        tag = self._tag(dockerfile)
        with self._locks[tag]:
            if self._exists(tag):
                return
            context = Path(tempfile.mkdtemp(dir=self._engine.folder))
            (context / "Dockerfile").write_text(dockerfile)
            (context / "bundle.pem").write_text(self._bundle)
            names = re.findall(r"--from=(\w+)", dockerfile)
            options = [f"--build-context={name}={FOLDERS[name]().resolve()}" for name in names]
            self._engine.build(context, tag, *options)
