"""Rules for the source that the linters cannot check."""

import re
from pathlib import Path

import gateway


def test_a_group_that_is_repeated_possessively_is_atomic():
    """Before Python 3.11.5, as in Debian 12, `(?:ab?c)*+` matches "a". `(?>ab?c)*+` is right everywhere."""
    lines = [
        line for file in Path(gateway.__file__).parent.rglob("*.py") for line in file.read_text().splitlines()
    ]
    repeats = {line: len(re.findall(r"\)[*+?]\+(?![#,])", line)) for line in lines}
    assert any(repeats.values())
    assert [line for line, count in repeats.items() if count > line.count("(?>")] == []
