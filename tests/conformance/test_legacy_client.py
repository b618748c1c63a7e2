from tests.conformance.suite import scenarios, shortfalls


async def test_every_scenario_of_2025_11_25_passes(through_gateway):
    assert shortfalls(await through_gateway("legacy"), scenarios("legacy")) == {}
