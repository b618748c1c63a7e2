import asyncio
import os
import sys
from pathlib import Path

import pytest

from gateway.sandbox import confine
from gateway.sandbox.denials import DENIALS
from gateway.sandbox.network.callers_backends import CallersBackends
from gateway.sandbox.network.reserved import RESERVED
from tests.sandbox.hosting import Host


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr(DENIALS, "_by_backend", {})
    monkeypatch.setattr(RESERVED, "callers_backends", CallersBackends())
    host = Host(tmp_path / "site")
    yield host
    await asyncio.gather(*(instance.child.stop() for instance in host.instances))


@pytest.fixture(params=["this kernel", "Landlock 1"])
def any_kernel(request, monkeypatch):
    """The first Landlock knows no network, so there the supervisor is all that holds a child."""
    if request.param == "Landlock 1":
        monkeypatch.setattr(confine, "landlock_version", lambda: 1)
