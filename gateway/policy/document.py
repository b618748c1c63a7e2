"""A policy file, as it is written."""

from typing import Literal, TypeAlias

from gateway.base.claims import pack_claims
from gateway.base.principal import Principal
from gateway.config.reader import KeyProblem, Located, Section, Where
from gateway.config.template import JsonTemplate, Template, templates_in
from gateway.policy.arguments.keywords import check_argument_names
from gateway.policy.arguments.rules import Rule
from gateway.policy.decision import Grant
from gateway.policy.overrides import Override
from gateway.policy.stubs import CheckStub
from gateway.protocol.messages import ListKind

Kind: TypeAlias = ListKind
# `allow` among a list's items also makes a bare `-` an error, and not a grant to everyone.
Verdict: TypeAlias = Literal["allow", "deny"] | Grant | tuple[Located[Literal["allow"] | Grant], ...]


class DescribedCaller(Section, frozen=True, kw_only=True):
    """A caller who is described in a policy test or on the command line, and has no token."""

    tenant: str = "default"
    """The caller's tenant. The default is `default`."""
    user: str = "user"
    """The caller's user id. The default is `user`."""
    client: str = ""
    """The id of the OAuth client that they call from."""
    scopes: frozenset[str] = frozenset()
    """The scopes that their token holds."""
    groups: frozenset[str] = frozenset()
    """Their groups and roles."""
    groups_omitted: bool = False
    """Tests a token from which the provider left the groups out because there are too many."""
    claims: dict[str, JsonTemplate] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """The token's other claims."""
    dynamic_client: bool = False
    """Tests a client that registered itself."""

    def __post_init__(self) -> None:
        if any(template.names for template in templates_in(self.claims)):
            raise KeyProblem(
                "claims", "cannot depend on the caller, since they describe the caller; write the values out"
            )

    def principal(self) -> Principal:
        groups = None if self.groups_omitted else self.groups
        return Principal(
            tenant=self.tenant,
            user=self.user,
            client=self.client,
            client_is_dynamic=self.dynamic_client,
            scopes=self.scopes,
            groups=groups,
            claims=pack_claims({name: value.render() for name, value in self.claims.items()}),
        )


class DescribedCall(Section, frozen=True, kw_only=True):
    """A call that is described in a policy test."""

    tool: str | None = None
    """The tool to call, by the backend's own name for it."""
    prompt: str | None = None
    """The prompt to get, by the backend's own name for it."""
    resource: Template | None = None
    """The URI to read."""
    arguments: dict[str, JsonTemplate] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """The arguments that the client gives."""

    def __post_init__(self) -> None:
        if [self.tool, self.prompt, self.resource].count(None) != 2:
            raise ValueError("a test names one `tool`, `prompt` or `resource`")
        if self.resource and self.arguments:
            raise KeyProblem("arguments", "a resource has none; remove `arguments`")


class EarlierCall(DescribedCall, frozen=True, kw_only=True):
    """One item of a test's `after`."""

    backend: str | None = None
    """The backend that is called, if it is not this policy's."""
    expect: Literal["allow", "deny", "confirm", "approve", "step_up"] | None = None
    """What the policy must decide. By default the call must run, with or without a confirmation."""


class Case(DescribedCall, frozen=True, kw_only=True):
    """One of a policy's `tests`."""

    where: Where = Where()
    name: str = ""
    """A label for the test, which is shown if it fails."""
    caller: DescribedCaller = DescribedCaller()
    """Who makes the call."""
    endpoint: str = ""
    """The endpoint that is called, or the backend's name for its own URL. The default is `url` itself."""
    after: tuple[EarlierCall, ...] = ()
    """The calls that the same caller has made before, in order, for testing flow rules."""
    checks: dict[str, CheckStub] = {}  # noqa: RUF012
    """What outside checks would answer, by name. None is contacted, and one that is left out allows."""
    expect: Literal["allow", "deny", "confirm", "approve", "step_up"]
    """What the policy must decide."""
    sends: dict[str, JsonTemplate] | None = None
    """The arguments that the backend must get."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sends is not None and self.expect in ("deny", "step_up"):
            raise KeyProblem("sends", "a refused call sends nothing; remove `sends`, or change `expect`")


class Document(Section, frozen=True, kw_only=True):
    """What one backend offers, and to whom. Whatever is not listed is denied."""

    where: Where = Where()
    backend: str | None = None
    """The backend that this policy is for. The default is the file's name without its extension."""
    defaults: Grant | None = None
    """Conditions and restrictions that hold for every entry in the file, on top of the entry's own."""
    arguments: dict[str, Rule] = {}  # noqa: RUF012
    """Rules for every tool and prompt that has the argument."""
    overrides: dict[Located[str], Override] = {}  # noqa: RUF012
    """The names and descriptions that clients see, by the backend's own name for a tool or prompt."""
    tools: dict[Located[str], Verdict] = {}  # noqa: RUF012
    """Maps the name of a tool, or a pattern with *, to `allow`, `deny`, a grant or a list of grants."""
    prompts: dict[Located[str], Verdict] = {}  # noqa: RUF012
    """Maps the name of a prompt, or a pattern with *, to `allow`, `deny`, a grant or a list of grants."""
    resources: dict[Located[Template], Verdict] = {}  # noqa: RUF012
    """Maps a URI, or a pattern with *, to `allow`, `deny`, a grant or a list of grants."""
    tests: tuple[Case, ...] = ()
    """Example calls with their expected decisions, which `mcp-gateway check` runs."""

    def __post_init__(self) -> None:
        check_argument_names(self.arguments, "arguments")
        if self.defaults is not None and self.defaults.without:
            raise KeyProblem("defaults", "inherits nothing, so `without` has nothing to drop; remove it")
