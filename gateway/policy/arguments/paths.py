"""`under`: whether a path lies within a folder, however its receiver reads it."""

import functools
import os
import posixpath
import re
import stat
import unicodedata
from collections.abc import Iterable
from urllib.parse import unquote

from gateway.policy.arguments.unicode_names import UnicodeVariantFinder
from gateway.policy.patterns import path_matcher

MAX_PATH_LENGTH = 4096
MAX_PATH_DEPTH = 64

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_PADDING = " \t\r\n\"'\ufeff\u1680\u2028\u2029"
_PLAIN = re.compile(r"[!#$&(-\[\]-~]*")
_SIMPLE_PATH = re.compile(r"(?:/[\w-][\w.-]*)+", re.ASCII)
"""Such a path is in its normal form, and every backend reads it in the same way."""
_PIECE = re.compile(r"[\x00-\x7f]?[^\x00-\x7f]{1,100}")
_DOTS = re.compile(r"(?:^|[/?#=:])\.\.(?:$|[/?#;&])|/\.(?:$|[/?#;])")


def lenient_form(text: str) -> str:
    """Returns the text as the most lenient backend would read it.

    It is percent-decoded twice, case-folded and trimmed, and a backslash becomes a slash.
    """
    if _PLAIN.fullmatch(text):
        return text.lower()
    text = unquote(unquote(text))
    if not text.isascii():
        # In pieces, since sorting a run of accents takes quadratic time.
        text = _PIECE.sub(lambda piece: unicodedata.normalize("NFKC", piece[0]), text)
    text = text.casefold().replace("\\", "/")
    return "/".join(segment.strip(_PADDING) for segment in text.split("/"))


def has_dot_segment(loose: str) -> bool:
    """Whether a segment is `.` or `..`, also with the `;parameters` that some servers drop."""
    return bool(_DOTS.search(loose))


def checked_path(
    path: str, roots: list[str], exceptions: list[str], variants: UnicodeVariantFinder | None
) -> str:
    """Returns the path to send to the backend, or raises ValueError if it is not allowed.

    `..` is resolved here, because after a symlink it has two meanings. `variants` is None if the path is on
    another host, where its links cannot be followed.
    """
    if not path.startswith("/"):
        raise ValueError("must be an absolute path, with no ~")
    if len(path.encode(errors="replace")) > MAX_PATH_LENGTH or path.count("/") > MAX_PATH_DEPTH:
        raise ValueError("is too long a path")
    normal = path if _SIMPLE_PATH.fullmatch(path) else _unambiguous(path)
    root = _check_within(normal, map(_normal_root, roots), exceptions)
    # With no link below its root, a path is within that root wherever the root itself leads.
    may_trust_root = not exceptions and normal != root and ".." not in "".join(roots)
    if variants and not (may_trust_root and _exists_with_no_link(normal, below=root)):
        _check_real_path(normal, roots, exceptions, variants)
    return normal + "/" if path.endswith("/") and normal != "/" else normal


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


_normal_root = functools.lru_cache(1024)(_normal)


def _unambiguous(path: str) -> str:
    """Returns its normal form, or raises ValueError."""
    normal = _normal(path)
    loose = lenient_form(normal)
    if CONTROL.search(path + loose) or has_dot_segment(loose) or normal != normal.rstrip():
        raise ValueError("is a path that could be read in two ways; write it plainly")
    return normal


def _check_real_path(
    path: str, roots: list[str], exceptions: list[str], variants: UnicodeVariantFinder
) -> None:
    rooted = [text for text in exceptions if text.startswith("/")]
    # A path with no link in it has none in its root either.
    if (real := _real(path, variants)) != path or rooted:
        # An exception that is spelt from a root holds under that root's real name too.
        _check_within(real, map(os.path.realpath, roots), [*exceptions, *map(os.path.realpath, rooted)])


def _check_within(path: str, roots: Iterable[str], exceptions: list[str]) -> str:
    """Returns the first root that holds the path."""
    for root in roots:
        if f"{path}/".startswith(root.rstrip("/") + "/"):
            break
    else:
        raise ValueError("is outside the folders that the policy allows")
    if exceptions:
        readings = {path.casefold() + "/", _normal(lenient_form(path)) + "/"}
        if any(path_matcher(lenient_form(text))(reading) for text in exceptions for reading in readings):
            raise ValueError("is a path that the policy excludes")
    return root


def _exists_with_no_link(path: str, below: str = "") -> bool:
    """True of most paths, and much quicker to find out than by resolving them."""
    try:
        while len(path) > len(below):
            if stat.S_ISLNK(os.lstat(path).st_mode):
                return False
            path = path.rpartition("/")[0]
    except OSError:
        return False
    return True


def _real(path: str, variants: UnicodeVariantFinder) -> str:
    """Takes a path that `_normal` has returned."""
    if _exists_with_no_link(path):
        return path
    try:
        try:
            return os.path.realpath(path, strict=True)
        except FileNotFoundError as missing:
            if variants.has_variant(missing.filename):
                raise ValueError("differs from an existing name only in its Unicode form") from None
            return os.path.realpath(path)
    except OSError:
        raise ValueError("is a path that cannot be followed") from None
