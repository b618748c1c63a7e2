"""The shortcut for simple paths gives what the full check does."""

import random

from gateway.policy.arguments import paths


def test_a_simple_path_is_unambiguous_and_normal():
    randomness = random.Random(1)
    pieces = [*"///aaB7..-_ %;?#=:\\\n\u00e9\uff0e", "..", "%2e"]
    samples = ["/" + "".join(randomness.choices(pieces, k=randomness.randint(0, 6))) for _ in range(20_000)]
    simple = [path for path in samples if paths._SIMPLE_PATH.fullmatch(path)]
    assert len(simple) > 500
    assert [path for path in simple if paths._unambiguous(path) != path] == []
