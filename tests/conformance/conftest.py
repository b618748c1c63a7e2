import contextlib

import pytest

from tests.conformance.relay import Relay
from tests.conformance.suite import backend_command, http_backend, run_suite


@pytest.fixture(params=["legacy", "modern"])
def backend_era(request):
    return request.param


@pytest.fixture(params=["stdio", "http"])
async def backends(request, backend_era):
    """The config's `backends`: one fixture, of each era over each transport. Its era is left to be found."""
    async with contextlib.AsyncExitStack() as stack:
        if request.param == "http":
            entry = {"url": await stack.enter_async_context(http_backend(backend_era))}
        else:
            command, *args = backend_command(backend_era, "stdio")
            entry = {"command": command, "args": args}
        yield {"fixture": entry | {"prefix": "", "relay": ["elicitation", "sampling", "roots"]}}


@pytest.fixture
def through_gateway(backends, start, tmp_path):
    """`await through_gateway(era)` runs the suite as a client of that era."""

    async def run(era):
        async with Relay() as relay:
            gateway = await start(backends, origins=[relay.origin])
            relay.send_to(gateway.url, token=gateway.token())
            return await run_suite(relay.url, era, tmp_path / "results")

    return run
