"""Normalises resource URIs for matching, and refuses those that could be read in two ways."""

import errno
import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from gateway.config.urls import DEFAULT_PORTS
from gateway.policy.arguments.paths import CONTROL, has_dot_segment, lenient_form
from gateway.protocol.names import MAX_URI_LENGTH

_PARTS = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*):)?(?://([^/?#]*))?([^?#]*)(.*)", re.DOTALL)
# Escapes that stay: decoded, they would end a part of the URI, or read as * or {}.
_KEPT_IN_PATH = re.compile(r"(%(?:2[35AF]|3F|5C|7[BD]))", re.IGNORECASE)
_KEPT_IN_QUERY = re.compile(r"(%(?:2[356ABF]|3[BDF]|5C|7[BD]))", re.IGNORECASE)


class Uri(NamedTuple):
    """A resource URI in the forms that a policy needs."""

    sent: str
    """The URI for the backend: what the client wrote, with `.` and `..` segments resolved."""
    normal: str
    """What an entry must match to allow it."""
    readings: frozenset[str]
    """What a lenient backend might take it for. An entry that matches one of these may still refuse it."""


def read_uri(text: str) -> Uri | None:
    """Parses a URI. Returns None if it is too long or ambiguous."""
    if len(text) > MAX_URI_LENGTH or CONTROL.search(text) or "\\" in text or text != text.strip():
        return None
    scheme, authority, path, rest = _split(text)
    if scheme.lower() in DEFAULT_PORTS and (not authority or "@" in authority or "%" in authority):
        return None
    if path.startswith("/"):
        resolved = _without_dots(path)
        if resolved is None:
            return None
        text = text[: len(text) - len(path + rest)] + resolved + rest
    try:
        normal = _normalised(text)
    except UnicodeError:
        return None
    loose, bare = lenient_form(normal), lenient_form(_normalised(text.removesuffix(rest))).rstrip("/")
    # After an empty segment, the rest is an absolute path to a backend that joins it to a folder.
    doubled = "//" in bare.replace("://", ":")
    if doubled or has_dot_segment(loose) or CONTROL.search(loose.replace("\n", "")):
        return None
    return Uri(text, normal, frozenset({loose, bare, bare + "/"}))


def link_target(uri: Uri, pattern: str) -> Uri | None:
    """Returns where a `file:` URI that matches the pattern leads on this host, or None if to itself.

    The pattern's own folder may be a link, and files within it keep that spelling. Raises ValueError if the
    target is unknown.
    """
    if not uri.normal.startswith("file:///"):
        return None
    path = unquote(_split(uri.normal)[2]).rstrip("/") or "/"
    try:
        real = os.path.realpath(path, strict=True)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return None  # A backend's `file:` URIs need not name real files.
        raise ValueError("it is a path that cannot be followed") from None
    if real == path:
        return None
    folder = unquote(_split(pattern.partition("*")[0])[2]).rpartition("/")[0]
    real_folder = os.path.realpath(folder or "/").rstrip("/")
    if f"{real}/".startswith(f"{real_folder}/"):
        real = folder + real.removeprefix(real_folder)
    if real == path:
        return None
    target = read_uri("file://" + quote(os.fsencode(real)))
    if target is None:
        raise ValueError("it leads through a symlink to a path that could be read in two ways")
    return target


def _normalised(text: str) -> str:
    """Normalises a URI, but only in ways that RFC 3986 and its scheme say keep the same resource."""
    scheme, authority, path, rest = _split(text)
    scheme = scheme.lower()
    if scheme in DEFAULT_PORTS and authority:
        authority = authority.lower().removesuffix(f":{DEFAULT_PORTS[scheme]}").removesuffix(".")
        path = path or ("" if authority.endswith("*") else "/")
    elif scheme == "file" and path.startswith("/") and (authority or "").lower() in ("", "localhost"):
        authority = ""
    place = _decoded(("" if authority is None else f"//{authority}") + path, _KEPT_IN_PATH)
    return (f"{scheme}:" if scheme else "") + place + _decoded(rest, _KEPT_IN_QUERY)


def _decoded(text: str, kept: re.Pattern[str]) -> str:
    if "%" not in text:
        return text
    pieces = enumerate(kept.split(text))
    return "".join(piece.upper() if n % 2 else unquote(piece, errors="strict") for n, piece in pieces)


def _split(text: str) -> tuple[str, str | None, str, str]:
    parts = _PARTS.fullmatch(text)
    assert parts
    return parts[1] or "", parts[2], parts[3], parts[4]


def _without_dots(path: str) -> str | None:
    kept: list[str] = []
    segments = path.split("/")[1:]
    for segment in segments:
        if segment == "..":
            if not kept:
                return None
            kept.pop()
        elif segment != ".":
            kept.append(segment)
    if segments[-1] in (".", ".."):
        kept.append("")  # The result names a folder, so it ends in a slash.
    return "/" + "/".join(kept)
