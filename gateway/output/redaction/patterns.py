"""Compiles patterns with RE2, whose searches take linear time whatever the text."""

import functools
from typing import Any

import re2

_MAX_MEMORY = 32 * 2**20
"""For the states that RE2 builds as texts need them. Once they do not fit, a search is many times slower."""


@functools.lru_cache(256)
def compiled(pattern: str, *, groups: bool) -> Any:
    """For UTF-8 text."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = not groups
    return re2.compile(pattern.encode(), options)


@functools.lru_cache(256)
def compiled_for_bytes(pattern: str) -> Any:
    """Here each byte is a character, so the text may be binary. The longest match wins."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = options.longest_match = True
    options.max_mem = _MAX_MEMORY
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(pattern.encode("ascii"), options)
