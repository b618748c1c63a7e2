"""Values with references in them, such as `${VAR}`, `${file:PATH}`, `${user_secret:NAME}` and `{tenant}`."""

import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from gateway.base.cache import Cache
from gateway.base.claims import LEFT_OUT
from gateway.base.principal import MAX_CLAIM_LENGTH, Principal
from gateway.config.stand_ins import MissingValue, active_stand_ins, candidates

SECRET_FILE_SECONDS = 2
CALLER_KINDS = ("tenant", "user", "claims")
"""The kinds of part that are filled in from the caller's token."""

_LITERAL = r"\$\{text:(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_CLAIM = r"claims\.[^{}\s|!]+"
_REFERENCE = re.compile(
    rf"{_LITERAL}|\$\$\{{|\$\{{((?:[^{{}}]|\{{(?:\w+|{_CLAIM})\}})*)\}}|\{{(tenant|user|data|{_CLAIM})\}}|\$\{{"
)
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)
_BRACED = re.compile(r"(?:^|/)(\{+ *([\w.-]+) *\}+)")
# What other tools would fill in. MongoDB's $gt and $$ROOT and a spreadsheet's $AB$1 are ordinary text.
_PLACEHOLDER = re.compile(
    r"""
    \{+\ *\.?[^\W\d] (?: [\w.:/-] | \[[\w.:/'" -]*\] )*   # {email}, {{ claims.sub }}, {claims[email]}
        (?: ![rsa] | \ *\|[\w |]* )? \ *\}+               # {email!s}, {{ email | lower }}
    | \$[A-Z][A-Z0-9]*_[A-Z0-9_]+                         # $API_KEY
    | (?<!\$) \$[A-Z]{2}[A-Z0-9]+ \b (?!\$[0-9])          # $EMAIL
    | \$\([A-Z][A-Z0-9_]+\)                               # $(EMAIL)
    | \$(?i: (?:home|user|tenant|token|email|claims) (?:_?id|_?name)? )\b   # $user, $tenant_id
    """,
    re.VERBOSE,
)
_UNSAFE = re.compile(r"^[.-]|[^A-Za-z0-9_.@-]")
_TEXT_KINDS = ("text", "outside")
_secret_files: Cache[str, str] = Cache(20_000)
secret_sources: set[tuple[Path, "Template"]] = set()
"""The folder and path of every `${file:...}` read so far. The sandbox hides these from children."""


class MissingSecret(Exception):
    """A `${file:...}` that depends on the caller has no file for this one."""


class MissingClaim(MissingSecret):
    """The caller's token has no usable value for a `{claims.NAME}`. Like a missing secret, that denies."""


class NotSet(ValueError):
    """A variable or a file that a template refers to is missing."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


StandIn: TypeAlias = Callable[[str, str], str]
"""Makes up a value, given the name of what is missing and the text before the reference."""


class Part(NamedTuple):
    """One piece of a template: plain text, or something that is filled in."""

    kind: Literal["text", "outside", "tenant", "user", "claims", "data", "file", "user_secret"]
    """`outside` is text from the environment or a file; `file` is read anew for each caller."""
    text: str = ""
    """For `claims` and `user_secret`, the name."""
    path: "Template | None" = None

    @property
    def reference(self) -> str:
        """How a part that depends on the caller is written."""
        return f"{{claims.{self.text}}}" if self.kind == "claims" else f"{{{self.kind}}}"


class Template(msgspec.Struct, frozen=True):
    """A string with its references parsed. Those that depend on the caller are filled in by `render`."""

    parts: tuple[Part, ...]
    names: frozenset[str]
    """Which of tenant, user, claims and data it depends on."""
    has_blank: bool = False
    """Whether a variable or file in it turned out to be empty."""
    placeholder: str = ""
    """The first piece of its text that looks like a reference but is none, such as `{email}`."""

    @classmethod
    def parse(cls, text: str, folder: Path = Path(), stand_in: StandIn | None = None) -> "Template":
        """Parses a string. Text from the environment or a file is never searched for more references."""
        if text and "{" not in text and "$" not in text:
            return cls((Part("text", text),), frozenset())
        _check_spelling(re.sub(_LITERAL, " ", text))
        parts: list[Part] = []
        end = 0
        for match in _REFERENCE.finditer(text):
            parts.append(Part("text", text[end : match.start()]))
            try:
                parts.append(_part(match, folder, stand_in))
            except NotSet as missing:
                if not stand_in:
                    raise
                parts.append(Part("outside", stand_in(missing.name, text[: match.start()])))
            end = match.end()
        has_blank = Part("outside") in parts
        parts = [
            part for part in (*parts, Part("text", text[end:])) if part.text or part.kind not in _TEXT_KINDS
        ]
        for first, second in itertools.pairwise(parts):
            if first.kind in CALLER_KINDS and second.kind in CALLER_KINDS:
                raise ValueError(
                    f"put a separator, such as /, between {first.reference} and {second.reference}"
                )
        names = {part.kind for part in parts} & {*CALLER_KINDS, "data"}
        if any(part.kind == "user_secret" for part in parts):
            names |= {"tenant", "user"}
        in_paths = (part.path.names for part in parts if part.path)
        return cls(tuple(parts), frozenset(names).union(*in_paths), has_blank, _placeholder_in(text))

    def refuse_placeholder(self) -> None:
        """Raises ValueError if the text holds what looks like a reference but is none."""
        if self.placeholder:
            raise ValueError(
                f"{self.placeholder} would be taken as plain text: only {{tenant}}, {{user}}, "
                f"{{claims.NAME}}, {{data}} and ${{VAR}} are filled in. "
                f"If that text is meant, write ${{text:{self.placeholder}}}"
            )

    @property
    def is_private(self) -> bool:
        """Whether it holds text from the gateway's host, which a caller may not know."""
        return any(part.kind in ("outside", "file", "data") for part in self.parts)

    @property
    def is_one_claim(self) -> bool:
        return len(self.parts) == 1 and self.parts[0].kind == "claims"

    @property
    def user_secrets(self) -> list[str]:
        """The NAME of each `${user_secret:NAME}` in it."""
        return [part.text for part in self.parts if part.kind == "user_secret"]

    def render(self, caller: Principal | None = None, data: str = "") -> str:
        """Leaves a user's secrets out. They travel with each call, as its credentials."""
        return "".join(self.pieces(caller, data))

    def render_with_secrets(self, caller: Principal, secrets: Mapping[str, str]) -> str:
        pairs = zip(self.parts, self.pieces(caller), strict=True)
        return "".join(secrets[part.text] if part.kind == "user_secret" else piece for part, piece in pairs)

    def pieces(self, caller: Principal | None = None, data: str = "") -> list[str]:
        """Returns the text of each part. Raises MissingSecret if the caller has no such file or claim."""
        pieces = []
        for index, (kind, text, path) in enumerate(self.parts):
            if kind == "data":
                text = data
            elif kind == "user_secret":
                text = ""
            elif path:
                try:
                    text = _read_for_caller(os.path.join(text, path.render(caller)))
                except MissingClaim:
                    raise
                except MissingSecret:
                    text = _stand_in_for_file(text, path)
                    if not text:
                        raise
            elif kind == "claims":
                text = escape_claim(_claim_text(caller, text), self._separator_after(index))
            elif kind in CALLER_KINDS:
                text = escape_claim(getattr(caller, kind), self._separator_after(index))
            pieces.append(text)
        return pieces

    def _separator_after(self, index: int) -> str:
        """Returns the character that follows a claim, if another claim comes later.

        It is escaped within the claim. Otherwise `{tenant}-{user}` would be the same text for the tenant
        a-b with the user c, and for the tenant a with the user b-c.
        """
        rest = self.parts[index + 1 :]
        return rest[0].text[:1] if any(part.kind in CALLER_KINDS for part in rest) else ""

    def __str__(self) -> str:
        """Returns the text for messages, without the values of variables and files."""
        return "".join(
            part.text
            if part.kind == "text"
            else "${...}"
            if part.kind in ("outside", "file", "user_secret")
            else part.reference
            for part in self.parts
        )


class JsonTemplate(msgspec.Struct, frozen=True):
    """A JSON value with a Template in place of each string."""

    value: Any

    def render(self, caller: Principal | None = None, data: str = "") -> Any:
        """A claim that is the whole value keeps its JSON type, and is not escaped."""
        if isinstance(self.value, Template) and self.value.is_one_claim:
            return _claim(caller, self.value.parts[0].text)

        def rendered(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: rendered(item) for key, item in value.items()}
            if isinstance(value, list):
                return [rendered(item) for item in value]
            return value.render(caller, data) if isinstance(value, Template) else value

        return rendered(self.value)


def templates_in(value: object) -> Iterator[Template]:
    """Yields every template in a section, at any depth."""
    if isinstance(value, Template):
        yield value
    elif isinstance(value, msgspec.Struct):
        yield from templates_in(msgspec.structs.astuple(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from templates_in(item)


def _claim(caller: Principal | None, name: str) -> Any:
    value = caller.claim(name) if caller else None
    # An empty list or object could well mean "no filter" to a backend.
    if value is None or value is LEFT_OUT or value in ([], {}):
        raise MissingClaim(f"the caller's token has no claim `{name}`")
    return value


def _claim_text(caller: Principal | None, name: str) -> str:
    value = _claim(caller, name)
    if type(value) not in (str, int, float, Decimal) or len(str(value)) > MAX_CLAIM_LENGTH:
        raise MissingClaim(
            f"the claim `{name}` is not a number or text of up to {MAX_CLAIM_LENGTH} characters"
        )
    return str(value)


def escape_claim(claim: str, separator: str = "") -> str:
    """Escapes a claim so that it is safe in a path, URL, option, header or pattern.

    `a/b` becomes `a~2Fb`, and no two claims give the same text. Percent-encoding would not do, because the
    receiver of a URL would undo it.
    """
    if not separator:
        return _UNSAFE.sub(_escape, claim)
    return re.sub(f"{_UNSAFE.pattern}|{re.escape(separator)}", _escape, claim)


def _escape(match: re.Match[str]) -> str:
    return "".join(f"~{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def _check_spelling(text: str) -> None:
    """Refuses a misspelt name. As plain text, `/srv/{tenant_id}` would be one folder for all tenants."""
    for braced, word in _BRACED.findall(text):
        stem = re.sub(r"[_.-]?(id|name|dir)$", "", word.lower())
        for name in ("tenant", "user", "data"):
            alike = stem == name or (name == "tenant" and difflib.get_close_matches(stem, [name], 1, 0.8))
            if alike and not braced.startswith(f"{{{name}}}"):
                raise ValueError(f"{braced} would be the same text for everyone; did you mean {{{name}}}?")


def _placeholder_in(text: str) -> str:
    # The inside of a reference is searched too: a default or a file's path may hold one.
    plain = _REFERENCE.sub(lambda match: f" ; {_REFERENCE.sub(';', match[1] or '')} ; ", text)
    found = _PLACEHOLDER.search(plain)
    return found[0] if found else ""


def _part(match: re.Match[str], folder: Path, stand_in: StandIn | None) -> Part:
    reference, name = match[1], match[2]
    if name and name.startswith("claims."):
        return Part("claims", name.removeprefix("claims."))
    if name:
        return Part(name)  # type: ignore[arg-type]
    if match[0] == "$${":
        return Part("text", "${")
    if match[0].startswith("${text:"):
        return Part("text", match[0].removeprefix("${text:").removesuffix("}"))
    reference = reference or ""
    if reference.startswith("user_secret:"):
        if not re.fullmatch(r"user_secret:[A-Za-z0-9_-]{1,64}", reference):
            raise ValueError(f"{match[0]} needs a name of 1 to 64 letters, digits, _ or -")
        return Part("user_secret", reference.removeprefix("user_secret:"))
    if reference.startswith("file:"):
        path = Template.parse(reference.removeprefix("file:"), folder, stand_in)
        if path.user_secrets:
            raise ValueError("${user_secret:...} cannot be part of a file's path; use {user} there")
        if "data" in path.names:
            raise ValueError(
                "${file:...} cannot read from {data}, which a backend can write; keep the file in another "
                "folder"
            )
        if any("\0" in part.text for part in path.parts):
            raise ValueError(f"the path {str(path)!r} holds a NUL character; remove it")
        secret_sources.add((folder, path))
        if path.names:
            return Part("file", str(folder), path)
        try:
            return Part("outside", _read(folder / path.render()))
        except OSError as error:
            raise NotSet(str(error.filename), f"cannot read {error.filename}: {error.strerror}") from None
    variable = _VARIABLE.fullmatch(reference)
    if not variable:
        raise ValueError(
            f"{match[0]} is not ${{VAR}}, ${{VAR:-default}} or ${{file:PATH}}; write $${{ for the text ${{"
        )
    value, default = os.environ.get(variable[1]), variable[2]
    if default and _REFERENCE.search(default):
        raise ValueError(f"the default of {variable[1]} is plain text: put other references after the }}")
    if not value and default is not None:
        return Part("text", default)
    if value is None:
        raise NotSet(variable[1], f"the environment variable {variable[1]} is not set")
    return Part("outside", value)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig").strip()


def _stand_in_for_file(folder: str, path: Template) -> str:
    """Returns a made-up secret if that is wanted and no caller's file is on this machine, or else ""."""
    stand_ins = active_stand_ins.get()
    fixed = itertools.takewhile(lambda part: part.kind in _TEXT_KINDS, path.parts)
    secrets_folder = os.path.dirname(os.path.join(folder, "".join(part.text for part in fixed)))
    if not stand_ins or os.path.isdir(secrets_folder):
        return ""
    stand_ins.missing.append(MissingValue(str(path), ""))
    return candidates(str(path), "", "")[0]


def _read_for_caller(path: str) -> str:
    secret = _secret_files.get(path)
    if secret is None:
        try:
            secret = _read(Path(path))
        except (OSError, ValueError):
            secret = ""
        _secret_files.put(path, secret, SECRET_FILE_SECONDS)
    if not secret:
        raise MissingSecret(f"{path} is missing, empty or unreadable")
    return secret
