"""Explains the mistakes that people make when they type or paste YAML."""

from yaml import Node, ScalarNode

_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = "\xa0\u202f\u200b\ufeff"
_SYNTAX_HINTS = {
    "cannot start any token": "indent with spaces, not tabs, and put a value that starts with @ in quotes",
    "alias": "put a value that starts with * in quotes",
    "parsing a flow": "close each bracket, and put a value with { or [ in it in quotes",
    "tab character": "indent with spaces, not tabs",
    "mapping values": "check the indentation and the space after each colon, or put the value in quotes",
    "parsing a block": "check the indentation, and that nothing follows a closing quote",
    "simple key": "put a colon and a space after each key",
    "parsing a quoted": "put a value that has a backslash in single quotes",
    "scanning a quoted": "an earlier quote is not closed",
}

REMOVED_KEYS = {"large_request_share": "; delete it, as large requests now wait their turn instead"}


def syntax_hint(problem: str, content: bytes) -> str:
    """Returns advice to add to the parser's error message, or "" if there is none."""
    for number, line in enumerate(content.splitlines(), 1):
        if line.startswith(b"```"):
            return f" (remove the ``` on line {number})"
        if "\xa0".encode() in line.partition(b"#")[0]:
            return f" (line {number} has a no-break space; type it again)"
    return next((f" ({hint})" for sign, hint in _SYNTAX_HINTS.items() if sign in problem), "")


def pasted_problem(node: Node) -> str | None:
    """Reports typographic quotes and invisible characters in an unquoted value.

    YAML reads them as letters, so a pasted `deny` entry would silently match nothing.
    """
    if not isinstance(node, ScalarNode) or node.style or node.value.isascii():
        return None
    if node.value[0] in _QUOTES:
        return "has typographic quotes; use straight ones"
    if set(node.value) & set(_INVISIBLE):
        return "has a no-break space or an invisible character; type it again"
    return None


def intended_key(node: Node) -> str:
    """Returns a key without the characters that `pasted_problem` reports, or "" if it is not text."""
    if not isinstance(node, ScalarNode):
        return ""
    return "".join(character for character in node.value if character not in _QUOTES + _INVISIBLE)


def switch_problem(word: str, key: str) -> str:
    """Returns the error message for a word such as `true` in place of a list of names."""
    if key.endswith(".required"):
        return "lists an object's keys; to demand a value, say `optional: false`"
    wanted = "the names of the arguments to record" if key.endswith(".audit") else "names"
    return f"takes a list of {wanted}, as in [a, b], not {word!r}. If that is a name, write [{word}]"
