"""The `resources` of one policy."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from gateway.base.principal import Principal
from gateway.config.reader import ConfigError, Located
from gateway.config.template import CALLER_KINDS, MissingClaim, Part, Template
from gateway.policy import patterns
from gateway.policy.arguments.checking import cite
from gateway.policy.arguments.paths import lenient_form
from gateway.policy.decision import DEFAULT_DENY, Decision
from gateway.policy.document import Verdict
from gateway.policy.entries import Context, Entry
from gateway.policy.names import shadowed_by
from gateway.policy.patterns import ANYTHING, Pattern, Wildcard
from gateway.policy.uris import Uri, link_target, read_uri

MAX_TEMPLATE_LENGTH = 1024
MAX_TEMPLATE_VARIABLES = 16

_CLAIM = re.compile(r"\{(?:tenant|user|claims\.[0-9]+)\}")
_CLAIM_BESIDE_WILDCARD = re.compile(r"\}[\w.@~-]*\*|\*[\w.@~-]*\{")
_EXPRESSION = re.compile(r"\{[^{}]*\}")
_SEGMENT, _SEGMENTS = "\ue001", "\ue002"
_VARIABLE_START = re.compile(f"[{{{_SEGMENT}{_SEGMENTS}]")
_CLAIM_AND_ITS_SURROUNDINGS = re.compile("[^/:]*\0[^/:]*")
_ONLY_CASE_MATTERS = re.compile(r"[A-Za-z0-9_./:@~*?=&#+-]*")
_SOMEONES_CLAIM = re.compile("~01|~02|~03[0-9a-f]+~04")
"""What `_for_someone` puts in place of a claim. No pattern spells this."""


class Match(NamedTuple):
    """The decision of one policy about a URI, and how closely its entry fits."""

    specificity: tuple[bool, int]
    """Whether an entry names the URI exactly, and else the most characters that a pattern spells out."""
    decision: Decision
    pattern: str = ""
    """The pattern that decided, filled in for this caller. Empty for an exact or an ambiguous URI."""


class ResourceTable:
    """Finds the entry for a URI or a URI template."""

    def __init__(self, written: dict[Located[Template], Verdict], context: Context) -> None:
        context = context.for_kind("resources")
        self._local = context.local
        self.entries: list[Entry] = []
        self._exact: dict[str, Entry] = {}
        self._exact_by_lenient_form: dict[str, Entry] = {}
        self._ordered: list[tuple[Template, Entry]] = []
        """Patterns, and names that depend on the caller, in the order in which they win."""
        self._index: patterns.LiteralIndex[int] = patterns.LiteralIndex()
        """Positions in `_ordered`, by the text that each entry spells out for every caller."""
        self._lenient_index: patterns.LiteralIndex[int] = patterns.LiteralIndex()
        """The same by the lenient reading of that text, where that differs."""
        keyed = []
        for key, verdict in written.items():
            context.check_templates([key.value], key.where)
            self.entries.append(Entry(str(key.value), key.where, verdict))
            keyed.append((key.value, self.entries[-1]))
        if context.defaults and any(
            grant.without for entry in self.entries for grant in entry.written_grants
        ):
            # Beside an entry that drops a default, a bare `allow` is a restriction, since it keeps them all.
            for entry in self.entries:
                entry.plain = False
        general_texts: dict[Entry, str] = {}
        for template, entry in sorted(keyed, key=lambda pair: (_is_pattern(pair[0]), not pair[1].denies)):
            try:
                general_texts[entry] = self._add(_in_normal_form(template, entry), entry)
            except ValueError as problem:
                raise ConfigError(entry.where, f"resources: {entry.key!r} {problem}") from None
        candidates = {entry: self._index.candidates(text) for entry, text in general_texts.items()}
        self._refuse_shadowed(general_texts, candidates)
        self._resolve(context, general_texts, candidates)

    def match(self, uri: Uri, caller: Principal) -> Match | None:
        """Decides a URI. A local `file:` URI that leads through a symlink must be allowed at its target
        too.
        """
        match = self._match_as_written(uri, caller)
        if match is None or not (self._local and match.decision.listed and match.pattern):
            return match
        try:
            target = link_target(uri, match.pattern)
        except ValueError as problem:
            return Match(match.specificity, Decision(rule=match.decision.rule, why=str(problem)))
        if target is None:
            return match
        there = self._match_as_written(target, caller)
        if there and there.decision.listed:
            # A bare `allow` is written nowhere as a grant. It adds nothing to the file's `defaults`.
            grant = there.decision.grant
            is_bare = not grant.written or (not grant.where.line and not match.decision.grant.without)
            if grant is match.decision.grant or is_bare:
                return match
        why = "it leads through a symlink to a file that is denied, or restricted in another way"
        return Match(match.specificity, Decision(rule=match.decision.rule, why=why))

    def _match_as_written(self, uri: Uri, caller: Principal) -> Match | None:
        if entry := self._exact.get(uri.normal):
            return Match((True, 0), entry.decide(caller))
        possible_restrictions = [
            self._exact_by_lenient_form[text]
            for text in sorted(uri.readings & self._exact_by_lenient_form.keys())
        ]
        specificity = (True, 0) if possible_restrictions else (False, -1)
        found, pattern = None, ""
        for template, entry in self._candidates(uri):
            text, has_claims = _for_caller(template, caller)
            if not has_claims and entry.plain:
                continue
            strictly, leniently = _matchers(text, entry.denies)
            # Without its claim, an entry allows nothing, but still restricts all that it could have matched.
            if has_claims and strictly(uri.normal):
                if "*" not in text:
                    return Match((True, 0), entry.decide(caller))
                if found is None:
                    found, pattern = entry, text
            elif not any(map(leniently, uri.readings)):
                continue
            elif not found and not entry.plain:
                possible_restrictions.append(entry)
            own_specificity = (False, len(text.replace("*", ""))) if "*" in text else (True, 0)
            specificity = max(specificity, own_specificity)
        if possible_restrictions:
            why = "a backend could take the URI for one that this entry restricts"
            if "{claims." in possible_restrictions[0].key:
                why += ", or the caller's token lacks a claim that the entry uses"
            return Match(specificity, Decision(rule=cite(possible_restrictions[0].where), why=why))
        return Match(specificity, found.decide(caller), pattern) if found else None

    def _candidates(self, uri: Uri) -> list[tuple[Template, Entry]]:
        """Returns the part of `_ordered` that may match the URI or one of its readings."""
        texts = sorted({uri.normal, *uri.readings}, key=len, reverse=True)
        positions = {*self._index.candidates(*texts), *self._lenient_index.candidates(*texts)}
        return [self._ordered[position] for position in sorted(positions)]

    def decide_template(self, uri_template: str, caller: Principal) -> Decision:
        """Lists a template if some expansion may be read. Allows completion only if all may."""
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
            for text in self._sample_expansions(general.normal, caller):
                uri = read_uri(text)
                match = uri and self._match_as_written(uri, caller)
                decisions.append(match.decision if match else DEFAULT_DENY)
        best = max(decisions, key=lambda decision: (decision.allowed, decision.listed))
        return msgspec.structs.replace(best, allowed=all(d.allowed for d in decisions), is_template=True)

    def _sample_expansions(self, marked: str, caller: Principal) -> Iterator[str]:
        """Yields the most general expansion, and one for each entry that can match any."""
        yield marked.replace(_SEGMENT, ANYTHING).replace(_SEGMENTS, f"{ANYTHING}/{ANYTHING}")
        narrow, wide = _expansions(marked), _expansions(lenient_form(marked).replace(_SEGMENT, _SEGMENTS))
        start, lenient_start = _whole_segments(marked), _whole_segments(lenient_form(marked))
        rendered = [(_for_caller(template, caller)[0], entry) for template, entry in self._ordered]
        for text, entry in (*self._exact.items(), *rendered):
            common = None
            if _may_start_with(text, entry.denies, start):
                common = patterns.common_text(narrow, _pattern(text, entry.denies))
            if (
                common is None
                and _may_start_with(lenient_form(text), entry.denies, lenient_start)
                and not entry.decide(caller).allowed
            ):
                common = patterns.common_text(wide, _pattern(lenient_form(text), entry.denies))
            if common:
                yield common

    def _add(self, template: Template, entry: Entry) -> str:
        """Returns the most general URI that the entry matches."""
        text = _for_someone(template)
        if not template.names and "*" not in text:
            if first := self._exact.get(text):
                raise ValueError(
                    f"is the same URI as the one on line {first.where.line}; keep one of the two"
                )
            self._exact[text] = entry
            if not entry.plain:
                self._exact_by_lenient_form.setdefault(lenient_form(text), entry)
            return text
        pattern = _pattern(text, entry.denies)
        patterns.require_compilable(pattern)
        as_written, lenient = _for_anyone(template)
        self._index.add(as_written.split("*"), len(self._ordered))
        if lenient != as_written:
            self._lenient_index.add(lenient.split("*"), len(self._ordered))
        self._ordered.append((template, entry))
        return patterns.sample(pattern)

    def _refuse_shadowed(self, general_texts: dict[Entry, str], candidates: dict[Entry, list[int]]) -> None:
        for position, (_, entry) in enumerate(self._ordered):
            earlier_ones = (self._ordered[each] for each in candidates[entry] if each < position)
            for template, earlier in () if entry.denies else earlier_ones:
                if _matchers(_for_someone(template), earlier.denies)[0](general_texts[entry]):
                    raise ConfigError(entry.where, f"resources: {entry.key!r} {shadowed_by(earlier)}")

    def _resolve(
        self, context: Context, general_texts: dict[Entry, str], candidates: dict[Entry, list[int]]
    ) -> None:
        """Makes each entry inherit from the first later pattern that covers all its URIs for a caller."""
        positions = {entry: position for position, (_, entry) in enumerate(self._ordered)}

        @functools.cache
        def matcher(position: int) -> Callable[[str], bool]:
            return patterns.compiled(_for_any_caller(_for_someone(self._ordered[position][0])))

        def refined_by(entry: Entry) -> Entry | None:
            general = general_texts[entry]
            for position in candidates[entry]:
                other = self._ordered[position][1]
                if (
                    position > positions.get(entry, -1)
                    and other.can_be_refined
                    and matcher(position)(general)
                ):
                    return other
            return None

        base = context.base_decision()
        # An entry is resolved after the later ones, which it may refine.
        for entry in reversed([*self._exact.values(), *positions]):
            refined = refined_by(entry) if entry.written_grants else None
            entry.resolve(refined, "resources", context, base)
            if refined:
                _check_claims_kept(entry, refined)


def _for_caller(template: Template, caller: Principal) -> tuple[str, bool]:
    """Fills in a pattern, and says whether the caller has its claims. If not, each of them becomes `*`."""
    try:
        return template.render(caller), True
    except MissingClaim:
        parts = tuple(Part("text", "*") if part.kind == "claims" else part for part in template.parts)
        return Template(parts, template.names).render(caller), False


def _for_someone(template: Template) -> str:
    """Fills in a pattern for a caller who stands for any."""
    text = ""
    for part in template.parts:
        if part.kind == "claims":
            text += f"~03{part.text.encode().hex()}~04"
        else:
            text += {"tenant": "~01", "user": "~02"}.get(part.kind, part.text)
    return text


def _for_anyone(template: Template) -> tuple[str, str]:
    """Returns the pattern with `*` for each claim, and the same for its lenient reading."""
    marked = "".join("\0" if part.kind in CALLER_KINDS else part.text for part in template.parts)
    text = marked.replace("\0", "*")
    if _ONLY_CASE_MATTERS.fullmatch(text):
        return text, text.lower()
    # A lenient backend might read a claim together with the text beside it, as in `%4{user}`.
    return text, lenient_form(_CLAIM_AND_ITS_SURROUNDINGS.sub("*", marked))


def _for_any_caller(text: str) -> Pattern:
    """Returns the pattern with a wildcard for each claim, which matches a name but no other wildcard."""
    claim = Wildcard("/?#" + ANYTHING)
    pieces = _SOMEONES_CLAIM.split(text)
    pattern: list[str | Wildcard] = []
    for piece in pieces[:-1]:
        pattern += [*patterns.parse(piece, one="/?#", two="?#"), claim]
    return (*pattern, *_pattern(pieces[-1], False))


def _check_claims_kept(entry: Entry, refined: Entry) -> None:
    """Refuses `/srv/acme/plan` beside `/srv/{tenant}/*` if it would be open to every tenant."""
    for claim in re.findall(r"\{(tenant|user|claims\.[^{}]+)\}", refined.key):
        if f"{{{claim}}}" in entry.key:
            continue
        is_other_claim = claim.startswith("claims.")
        key, label = ("claims", claim) if is_other_claim else (f"{claim}s", f"{claim}s")
        for grant in entry.written_grants:
            if label not in grant.lists() and key not in grant.without:
                raise ConfigError(
                    grant.where,
                    f"{entry.key}: this refines {refined.label}, which gives each "
                    f"{'caller' if is_other_claim else claim} only their own. "
                    f"Name who may read it with `{key}`, or write `without: [{key}]`",
                )


def _is_pattern(template: Template) -> bool:
    return any("*" in part.text for part in template.parts if part.kind != "claims")


def _in_normal_form(template: Template, entry: Entry) -> Template:
    if any(part.kind in ("data", "file") for part in template.parts):
        raise ValueError(
            "may depend on {tenant}, {user} and {claims.NAME} alone; remove the other placeholder"
        )
    # Claims go by their position, since normalising could change a name such as https://Example.com/team.
    numbered = [
        Part("claims", str(position)) if part.kind == "claims" else part
        for position, part in enumerate(template.parts)
    ]
    text = "".join(part.reference if part.kind in CALLER_KINDS else part.text for part in numbered)
    if "{" in _CLAIM.sub("", text):
        raise ValueError("can never apply: write * in place of a URI template's {variable}")
    if not entry.denies and _CLAIM_BESIDE_WILDCARD.search(text):
        raise ValueError("would match other callers' names too: put / or : between the claim and the *")
    uri = read_uri(text)
    if uri is None or uri.sent != text:
        raise ValueError(
            "can never apply: a URI with `..`, an empty segment or a backslash is never matched. Write it "
            "without them"
        )
    if uri.normal == text and not template.is_private:
        return template
    normal = Template.parse(uri.normal)
    parts = (template.parts[int(part.text)] if part.kind == "claims" else part for part in normal.parts)
    return Template(tuple(parts), normal.names)


def _pattern(text: str, denies: bool) -> Pattern:
    """Parses a URI pattern.

    In a denial, and at the end, `*` matches anything. Elsewhere `*` stays within a segment, and `**` within
    the path.
    """
    if denies:
        return patterns.parse(text)
    body = text.rstrip("*")
    pattern = patterns.parse(body, one="/?#", two="?#")
    return pattern if body == text else (*pattern, Wildcard())


@functools.lru_cache(maxsize=8192)
def _matchers(text: str, denies: bool) -> tuple[Callable[[str], bool], Callable[[str], bool]]:
    """Returns a matcher for the pattern as written, and one for its lenient reading."""
    strictly, lenient_text = patterns.compiled(_pattern(text, denies)), lenient_form(text)
    if lenient_text == text:
        return strictly, strictly
    return strictly, patterns.compiled(_pattern(lenient_text, denies))


def _marked(uri_template: str, *, query: bool) -> str:
    """Puts a marker for each variable of an RFC 6570 template. Many servers let the last hold slashes."""
    if not query:
        uri_template = re.sub(r"\{[?&#][^{}]*\}", "", uri_template)

    def mark(expression: re.Match[str]) -> str:
        operator = expression[0][1]
        spans = operator in "+/?&#" or expression[0].endswith("*}") or expression.end() == len(uri_template)
        prefix = operator if operator in "/.;?&#" else ""
        return prefix + (_SEGMENTS if spans else _SEGMENT)

    return _EXPRESSION.sub(mark, uri_template)


def _whole_segments(marked: str) -> list[str]:
    """Returns the segments that every expansion of a template begins with."""
    return _VARIABLE_START.split(marked)[0].split("/")[:-1]


def _may_start_with(pattern: str, denies: bool, segments: list[str]) -> bool:
    """A quick test. False if no URI that begins with these segments matches the pattern."""
    for own, given in zip(pattern.split("/"), segments, strict=False):
        if "*" not in own:
            if own != given:
                return False
        elif denies or "**" in own:  # It can match slashes, so the later segments do not line up.
            break
    return True


def _expansions(marked: str) -> Pattern:
    variable = {_SEGMENT: Wildcard("/?#"), _SEGMENTS: Wildcard()}
    pattern: list[str | Wildcard] = []
    for character in marked:
        pattern += [Wildcard("/", repeats=False), variable[character]] if character in variable else character
    return tuple(pattern)
