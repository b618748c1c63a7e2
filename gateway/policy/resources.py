"""The `resources` of one policy."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from gateway.base.principal import Principal
from gateway.config.reader import ConfigError, Located
from gateway.config.template import Template
from gateway.policy import patterns
from gateway.policy.arguments import cite
from gateway.policy.decision import DEFAULT_DENY, Decision
from gateway.policy.document import Verdict
from gateway.policy.entries import Context, Entry
from gateway.policy.names import shadowed_by
from gateway.policy.paths import loosely
from gateway.policy.patterns import ANYTHING, Pattern, Wildcard
from gateway.policy.uris import Uri, read_uri

MAX_TEMPLATE_LENGTH = 1024
MAX_TEMPLATE_VARIABLES = 16

_CLAIM = re.compile(r"\{(?:tenant|user)\}")
_CLAIM_BESIDE_WILDCARD = re.compile(r"\}[\w.@~-]*\*|\*[\w.@~-]*\{")
_EXPRESSION = re.compile(r"\{[^{}]*\}")
_SEGMENT, _SEGMENTS = "\ue001", "\ue002"
_VARIABLE_START = re.compile(f"[{{{_SEGMENT}{_SEGMENTS}]")
_SOMEONE = Principal(tenant="\x01", user="\x02")
"""Stands for any caller: no pattern spells these claims."""


class Match(NamedTuple):
    specificity: tuple[bool, int]
    """Whether an entry names the URI exactly, and else the most characters that a pattern spells out."""
    decision: Decision


class ResourceTable:
    def __init__(self, written: dict[Located[Template], Verdict], context: Context) -> None:
        context = context._replace(rules={})
        base = context.base_decision({})
        self.entries: list[Entry] = []
        self._exact: dict[str, Entry] = {}
        self._exact_loosely: dict[str, Entry] = {}
        self._ordered: list[tuple[Template, Entry]] = []
        """Patterns, and names that depend on the caller, in the order in which they win."""
        keyed = []
        for key, verdict in written.items():
            context.check_templates([key.value], key.where)
            self.entries.append(Entry(str(key.value), key.where, verdict, "resources", context, base))
            keyed.append((key.value, self.entries[-1]))
        for template, entry in sorted(keyed, key=lambda pair: (_is_pattern(pair[0]), not pair[1].denies)):
            try:
                self._add(_in_normal_form(template, entry), entry)
            except ValueError as problem:
                raise ConfigError(entry.where, f"resources: {entry.key!r} {problem}") from None

    def match(self, uri: Uri, caller: Principal) -> Match | None:
        if entry := self._exact.get(uri.normal):
            return Match((True, 0), entry.decide(caller))
        doubts = [self._exact_loosely[text] for text in sorted(uri.readings & self._exact_loosely.keys())]
        specificity = (True, 0) if doubts else (False, -1)
        found = None
        for template, entry in self._ordered:
            text = template.render(caller)
            strictly, leniently = _matchers(text, entry.denies)
            if strictly(uri.normal):
                if "*" not in text:
                    return Match((True, 0), entry.decide(caller))
                found = found or entry
            elif not any(map(leniently, uri.readings)):
                continue
            elif not found and not entry.plain:
                doubts.append(entry)
            specificity = max(specificity, ("*" not in text, len(text.replace("*", "")) * ("*" in text)))
        if doubts:
            why = "a backend could take the URI for one that this entry restricts"
            return Match(specificity, Decision(rule=cite(doubts[0].where), why=why))
        return Match(specificity, found.decide(caller)) if found else None

    def decide_template(self, uri_template: str, caller: Principal) -> Decision:
        """Listed if some expansion may be read. Allowed, and so completed, only if every one may."""
        if (
            len(uri_template) > MAX_TEMPLATE_LENGTH
            or len(_VARIABLE_START.findall(uri_template)) > MAX_TEMPLATE_VARIABLES
        ):
            return DEFAULT_DENY
        decisions = []
        for marked in dict.fromkeys(_marked(uri_template, query=query) for query in (False, True)):
            general = read_uri(marked)
            if general is None:
                return DEFAULT_DENY
            for text in self._telling_expansions(general.normal, caller):
                uri = read_uri(text)
                match = uri and self.match(uri, caller)
                decisions.append(match.decision if match else DEFAULT_DENY)
        best = max(decisions, key=lambda decision: (decision.allowed, decision.listed))
        return msgspec.structs.replace(best, allowed=all(d.allowed for d in decisions), is_template=True)

    def _telling_expansions(self, marked: str, caller: Principal) -> Iterator[str]:
        """The most general expansion, and one for each entry that can match any."""
        yield marked.replace(_SEGMENT, ANYTHING).replace(_SEGMENTS, f"{ANYTHING}/{ANYTHING}")
        narrow, wide = _expansions(marked), _expansions(loosely(marked).replace(_SEGMENT, _SEGMENTS))
        rendered = [(template.render(caller), entry) for template, entry in self._ordered]
        for text, entry in (*self._exact.items(), *rendered):
            common = patterns.common_text(narrow, _pattern(text, entry.denies))
            if common is None and not entry.decide(caller).allowed:
                common = patterns.common_text(wide, _pattern(loosely(text), entry.denies))
            if common:
                yield common

    def _add(self, template: Template, entry: Entry) -> None:
        text = template.render(_SOMEONE)
        if not template.names and "*" not in text:
            if first := self._exact.get(text):
                raise ValueError(f"is the same URI as the one on line {first.where.line}")
            self._exact[text] = entry
            if not entry.plain:
                self._exact_loosely.setdefault(loosely(text), entry)
            return
        _matchers(text, entry.denies)
        general = patterns.sample(_pattern(text, entry.denies))
        for other, earlier in () if entry.denies else self._ordered:
            if _matchers(other.render(_SOMEONE), earlier.denies)[0](general):
                raise ValueError(shadowed_by(earlier))
        self._ordered.append((template, entry))


def _is_pattern(template: Template) -> bool:
    return any("*" in part.text for part in template.parts)


def _in_normal_form(template: Template, entry: Entry) -> Template:
    if any(part.kind in ("data", "file") for part in template.parts):
        raise ValueError("may depend on {tenant} and {user} alone")
    text = "".join(part.text or f"{{{part.kind}}}" * (part.kind != "outside") for part in template.parts)
    if "{" in _CLAIM.sub("", text):
        raise ValueError("can never apply: write * in place of a URI template's {variable}")
    if not entry.denies and _CLAIM_BESIDE_WILDCARD.search(text):
        raise ValueError("would match other callers' names too: put / or : between the claim and the *")
    uri = read_uri(text)
    if uri is None or uri.sent != text:
        raise ValueError("can never apply: a URI with `..`, an empty segment or a backslash is never matched")
    return Template.parse(uri.normal)


def _pattern(text: str, denies: bool) -> Pattern:
    """In a denial, and at the end, `*` is anything. Elsewhere it stays in its segment; `**` in the path."""
    if denies:
        return patterns.parse(text)
    body = text.rstrip("*")
    return patterns.parse(body, one="/?#", two="?#") + (Wildcard(),) * (body != text)


@functools.lru_cache(maxsize=8192)
def _matchers(text: str, denies: bool) -> tuple[Callable[[str], bool], Callable[[str], bool]]:
    return patterns.compiled(_pattern(text, denies)), patterns.compiled(_pattern(loosely(text), denies))


def _marked(uri_template: str, *, query: bool) -> str:
    """An RFC 6570 template with a mark for each variable. Many servers let the last one hold slashes."""
    if not query:
        uri_template = re.sub(r"\{[?&#][^{}]*\}", "", uri_template)

    def mark(expression: re.Match[str]) -> str:
        operator = expression[0][1]
        spans = operator in "+/?&#" or expression[0].endswith("*}") or expression.end() == len(uri_template)
        return operator * (operator in "/.;?&#") + (_SEGMENTS if spans else _SEGMENT)

    return _EXPRESSION.sub(mark, uri_template)


def _expansions(marked: str) -> Pattern:
    variable = {_SEGMENT: Wildcard("/?#"), _SEGMENTS: Wildcard()}
    pattern: list[str | Wildcard] = []
    for character in marked:
        pattern += [Wildcard("/", repeats=False), variable[character]] if character in variable else character
    return tuple(pattern)
