import pytest

from tests.conformance.suite import scenarios, shortfalls

# Unscored. It is about resuming a stream, and checks nothing when, as here, the answer is plain JSON.
NOT_APPLICABLE = {"server-sse-polling"}


async def test_every_scenario_of_2025_11_25_passes(through_gateway):
    assert shortfalls(await through_gateway("legacy"), scenarios("legacy") - NOT_APPLICABLE) == {}


@pytest.mark.parametrize(("backends", "backend_era"), [("http", "legacy")], indirect=["backends"])
async def test_a_stream_that_the_sdk_closes_before_its_result_is_resumed(backends, start):
    client = await (await start(backends)).client("legacy")
    assert (await client.call("test_reconnection")).text == "Still here."
