import itertools
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.backends import Scripted  # noqa: E402
from tests.support.gateway import Gateway  # noqa: E402

os.environ["PATH"] = f"{Path(__file__).parents[1] / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture
async def backend(tmp_path):
    """`await backend("legacy", "http", quirks={...}, tools=[...], isolation="shared")`"""
    started = []

    async def make(era="modern", transport="stdio", quirks=None, tools=(), **settings):
        scripted = Scripted(
            tmp_path / f"backend{len(started)}", era, transport, quirks or {}, tools, settings
        )
        started.append(scripted)
        return await scripted.start()

    yield make
    for scripted in started:
        scripted.stop()


@pytest.fixture
async def start(tmp_path, backend):
    """`await start({"name": backend}, {"name": policy}, limits={...})`: see Gateway."""
    started, numbers = [], itertools.count()

    async def make(backends, policies=None, **config):
        started.append(Gateway(tmp_path / f"gateway{next(numbers)}", backends, policies, **config))
        return await started[-1].start()

    yield make
    for gateway in started:
        await gateway.close()


@pytest.fixture(params=["modern", "legacy"])
def era(request):
    """The client's."""
    return request.param
