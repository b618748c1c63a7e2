"""Loading takes work in proportion to the file. Calls are counted, since time depends on the machine."""

import random
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.reader import ConfigError
from gateway.config.settings import load_settings
from gateway.policy import patterns, resources
from gateway.policy.policies import Policies
from tests.policy.helpers import caller, load, write

GRANTS = "tools:\n  a:\n"


def calls_to_load(folder, head, line, count):
    config = load_settings(
        write(folder, head + "".join(line.replace("#", str(n)) + "\n" for n in range(count)))
    )
    calls = 0

    def count_call(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count_call)
    try:
        Policies.load(config)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("head", "line"),
    [
        (GRANTS, "  - {tenants: acme, users: u#}"),
        ("tools:\n  '*': {confirm: true}\n  a:\n", "  - {claims: {team: t#}}"),
        ("tools:\n", "  '*_t#_*': {groups: g#}"),
        ("resources:\n", "  'db://{tenant}/t#/*': {groups: g#}"),
        ("resources:\n", "  'db://*/t#/*.md': {groups: g#}"),
        ("resources:\n", "  'db://{tenant}-é#/*': {groups: g#}"),
    ],
)
def test_four_times_the_entries_take_about_four_times_the_work(tmp_path, head, line):
    assert calls_to_load(tmp_path, head, line, 400) < 4.5 * calls_to_load(tmp_path, head, line, 100)


def test_a_long_list_of_grants_keeps_its_order_and_its_checks(tmp_path):
    text = GRANTS + "".join(f"  - {{groups: g{n}}}\n" for n in range(30)) + "  - {users: bob}\n"
    policies = load(tmp_path, text)
    assert policies.decide("b", "tools", "a", caller(user="bob", groups=["g20", "g3"])).rule == "b.yaml:6"
    assert policies.decide("b", "tools", "a", caller(user="bob")).rule == "b.yaml:33"
    assert not policies.decide("b", "tools", "a", caller(user="bob", groups=None)).listed
    with pytest.raises(ConfigError, match=r"taken by the one at b\.yaml:10"):
        load(tmp_path, text + "  - {groups: g7, users: ann}")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.text("ab", max_size=10), min_size=8, max_size=20), st.text("ab", max_size=14))
def test_the_index_finds_every_pattern_that_matches(middles, text):
    index = patterns.PatternIndex()
    for position, middle in enumerate(middles):
        index.add(patterns.parse(f"*{middle}*"), position)
    assert list(index.matching(text)) == [
        position for position, middle in enumerate(middles) if middle in text
    ]


SEGMENTS = [
    "a",
    "A",
    "b",
    "%61",
    "%2561",
    "a%2Fb",
    "'a",
    "é",
    "alice",
    "Alice",
    "a:alice",
    "alice.md",
    "Jlice",
    "b-alice",
]
PATTERN_SEGMENTS = [
    *SEGMENTS,
    "*",
    "**",
    "a*",
    "{user}",
    "a:{user}",
    "{user}.md",
    "{claims.team}",
    "%4{user}",
    "B-{user}",
]
VERDICTS = ["allow", "deny", "{groups: staff}", "{confirm: true}"]


def test_the_indexes_of_resources_change_no_decision(tmp_path):
    rng, decided = random.Random(0), set()

    def uri_of(segments):
        return "db://" + "/".join(rng.choices(segments, k=rng.randint(1, 3)))

    for _ in range(40):
        entries = {uri_of(PATTERN_SEGMENTS) + rng.choice(["", "/*"]): rng.choice(VERDICTS) for _ in range(8)}
        text = "resources:\n" + "".join(f'  "{key}": {verdict}\n' for key, verdict in entries.items())
        try:
            policies = load(tmp_path, text)
        except ConfigError:  # One entry hides another.
            continue
        uris, who = [uri_of(SEGMENTS) for _ in range(40)], caller(user="alice")

        def decisions(policies=policies, uris=uris, who=who):
            templates = [policies.decide_template("b", uri + "/{name}", who) for uri in uris[:5]]
            return [policies.decide_resource(uri, who)[1].get("b") for uri in uris] + templates

        with (
            mock.patch.object(resources.ResourceTable, "_candidates", lambda table, uri: table._ordered),
            mock.patch.object(resources, "_may_start_with", lambda *_: True),
        ):
            expected = decisions()
        assert decisions() == expected, text
        decided |= {(each.allowed, each.why.startswith("a backend could")) for each in expected if each}
    assert decided == {(True, False), (False, False), (False, True)}


def test_a_uri_is_compared_with_few_of_many_patterns(tmp_path):
    text = "resources:\n" + "".join(f"  'db://{{tenant}}/t{n}/*': allow\n" for n in range(300))
    policies = load(tmp_path, text)
    with mock.patch.object(resources, "_matchers", wraps=resources._matchers) as matchers:
        assert policies.decide_resource("db://acme/t299/a", caller())[1]["b"].allowed
    assert matchers.call_count < 10
