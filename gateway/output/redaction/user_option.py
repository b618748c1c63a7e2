"""Finds the logins that a backend is given in the form that curl takes: `-u admin:PASSWORD`.

Other programs use `-u` for a user and a group, a URL or a file, and those may hold a colon too.
"""

import re
import shlex
from collections.abc import Iterator

# Also at the end of a run of curl's usual switches, as in `-fsSu`.
_OPTION = re.compile(r"-[fikLsSv]*u|--user|--proxy-user")
_WITH_NO_SPACE = r"-u(?![\w-]*+=)"  # As in `-uadmin:PASSWORD`, and unlike `-upstream=db:primary`.
_WHOLE_ARGUMENT = re.compile(rf"{_WITH_NO_SPACE}(\w.*|:.*)")
_BEFORE_LOGIN = rf"(?<!\S)(?:(?:{_OPTION.pattern})(?:=|\s++)|{_WITH_NO_SPACE})"
_SHELL_WORD = re.compile(_BEFORE_LOGIN + r"""((?>"(?>\\.|[^"\\])*+"|'[^']*+'|\\.|[^\s"'\\;&|()<>])++)""")
_PLAIN_WORD = re.compile(_BEFORE_LOGIN + r"""([^\s"']++)""")
_SHELL_COMMAND_OPTION = re.compile(r"-[a-z]{0,3}c")  # As in `sh -c` and `bash -lc`.
_LOGIN = re.compile(r"([\w.@+=/\\${}-]*+):(.*)")
_OTHER_FORMS = (
    r"\d+:\d+|(?P<name>[^:]+):(?P=name)|.*:(nobody|nogroup|root|staff|users|wheel)",  # A user and a group.
    r"[^:]*:\d{1,5}([,/?;][^A-Z]*)?",  # A host and a port, or a user and a group's number.
    r"[^:]*://.*|(arn|urn|jdbc|file|sqlite|unix|git@[^:]+|system:(serviceaccount|node)):.*",  # An address.
    r"[A-Za-z]:[\\/].*",  # A path on Windows.
    r"[^:]*:\$([A-Z_]+|\{\w+\}|\(.*)",  # A shell fills this in.
)
_NO_LOGIN = re.compile("|".join(_OTHER_FORMS))


def logins_in(name: str, value: str) -> Iterator[tuple[str, str]]:
    """Yields each user and password that the setting with this name and value gives."""
    for word in _words_after_option(name, value):
        if (login := _LOGIN.fullmatch(word)) and not _NO_LOGIN.fullmatch(word):
            yield login[1], login[2]


def _words_after_option(name: str, value: str) -> Iterator[str]:
    """The value may be the option's own, one whole argument, or a command line, as after `sh -c`."""
    if _OPTION.fullmatch(name):
        yield value
    if argument := _WHOLE_ARGUMENT.fullmatch(value):
        yield argument[1]
        if " " not in value:
            return  # It is no command line, so a backslash in it escapes nothing.
    for word in _SHELL_WORD.findall(value):
        yield from shlex.split(word)
    if not _SHELL_COMMAND_OPTION.fullmatch(name):  # Where no shell reads it, a password may hold `;` or `&`.
        yield from _PLAIN_WORD.findall(value)
