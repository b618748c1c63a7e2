"""The shortcuts for simple paths give what the full check does."""

import itertools
import random

from gateway.policy.arguments import paths
from gateway.policy.arguments.unicode_names import UnicodeVariantFinder


def test_a_simple_path_is_unambiguous_and_normal():
    randomness = random.Random(1)
    pieces = [*"///aaB7..-_ %;?#=:\\\n\u00e9\uff0e", "..", "%2e"]
    samples = ["/" + "".join(randomness.choices(pieces, k=randomness.randint(0, 6))) for _ in range(20_000)]
    simple = [path for path in samples if paths._SIMPLE_PATH.fullmatch(path)]
    assert len(simple) > 500
    assert [path for path in simple if paths._unambiguous(path) != path] == []


def test_looking_only_below_the_root_gives_what_resolving_the_whole_path_does(tmp_path):
    (tmp_path / "a/a/b").mkdir(parents=True)
    (tmp_path / "b").mkdir()
    for link, target in {"l": "a/a", "a/l": "../b", "a/a/l": "b", "b/l": "l", "b/a": "missing"}.items():
        (tmp_path / link).symlink_to(target)

    def outcome(path, root, exceptions):
        try:
            return paths.checked_path(path, [root], exceptions, UnicodeVariantFinder())
        except ValueError as refusal:
            return str(refusal)

    names = ["/".join(each) for depth in (1, 2, 3) for each in itertools.product("abl", repeat=depth)]
    for root in ("/", *(f"{tmp_path}/{name}" for name in ("", "a", "l", "l/", "a/l", "b/l", "l/../b"))):
        for path in (f"{tmp_path}/{name}" for name in names):
            assert outcome(path, root, []) == outcome(path, root, ["never-there"]), (path, root)
