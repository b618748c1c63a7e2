import json
from subprocess import DEVNULL, PIPE, Popen

import pytest

from tests.accounts.world import World
from tests.support.gateway import ROOT


@pytest.fixture(scope="session")
def servers():
    command = ["node", ROOT / "tests/node/fixtures/accounts.mjs"]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True) as process:
        yield World(json.loads(next(line for line in process.stdout if line.startswith("{"))))


@pytest.fixture
def world(servers):
    servers.control("reset")
    return servers
