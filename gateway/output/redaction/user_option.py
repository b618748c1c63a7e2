"""Finds the logins that a backend is given in the form that curl takes: `-u admin:PASSWORD`.

Other programs use `-u` for a user and a group, a URL or a file, and those may hold a colon too.
"""

import contextlib
import re
import shlex
from collections.abc import Iterator

_OPTION = r"-[fikLsSv]*u|--user|--proxy-user"  # Also at the end of a run of curl's usual switches.
_SHELL_WORD = r"""(?>"[^"]*+"|'[^']*+'|\\.|[^\s"'\\;&|()<>])++"""
_IN_COMMAND = re.compile(rf"(?<!\S)(?:{_OPTION})(?:=|\s++)({_SHELL_WORD})")
_LOGIN = re.compile(r"([\w.@+=/\\${}-]*+):(.*)")
_OTHER_FORMS = (
    r"\d+:\d+|(?P<name>[^:]+):(?P=name)|.*:(nobody|nogroup|root|staff|users|wheel)",  # A user and a group.
    r"[^:]*:\d{1,5}([,/?;].*)?",  # A host and a port, or a user and a group's number.
    r"[^:]*://.*|(arn|urn|jdbc|file|sqlite|unix|git@[^:]+|system:(serviceaccount|node)):.*",  # An address.
    r"[A-Za-z]:[\\/].*",  # A path on Windows.
    r"[^:]*:\$([A-Z_]+|\{\w+\}|\(.*)",  # A shell fills this in.
)
_NO_LOGIN = re.compile("|".join(_OTHER_FORMS))


def logins_in(name: str, value: str) -> Iterator[tuple[str, str]]:
    """Each user and password. The value may be the option's own, or a command line, as after `sh -c`."""
    words = [value] if re.fullmatch(_OPTION, name) else []
    for word in _IN_COMMAND.findall(value):
        with contextlib.suppress(ValueError):
            words += shlex.split(word)
    for word in words:
        if (login := _LOGIN.fullmatch(word)) and not _NO_LOGIN.fullmatch(word):
            yield login[1], login[2]
