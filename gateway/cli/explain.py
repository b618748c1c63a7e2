"""`mcp-gateway explain`."""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from gateway.base.principal import Principal
from gateway.cli.live import printable
from gateway.cli.options import config_option
from gateway.config.reader import nearest
from gateway.config.settings import Settings, load_settings
from gateway.policy.arguments import cite
from gateway.policy.decision import Grant
from gateway.policy.document import Caller, Kind
from gateway.policy.lock import LOCK_NAME
from gateway.policy.policies import Policies
from gateway.policy.trial import Outcome, Question, trial
from gateway.protocol.errors import Refusal
from gateway.protocol.messages import Json, decode, encode
from gateway.protocol.names import public_name

_VERDICTS = {
    "allow": "Allowed",
    "confirm": "Allowed once the user confirms",
    "step_up": "Denied, with a challenge for more scopes,",
    "deny": "Denied",
}


def _json_object(text: str) -> Json:
    value = decode(text.encode())
    if type(value) is not dict:
        raise ValueError('give a JSON object, such as {"path": "/srv/a.txt"}')
    return value


@click.command()
@config_option
@click.option("--token", metavar="TOKEN", help="A token to validate and use as the caller; - reads it.")
@click.option("--tenant", metavar="NAME", help="The caller's tenant, in place of a token.")
@click.option("--user", metavar="NAME")
@click.option("--client", metavar="ID")
@click.option("--scope", "scopes", metavar="SCOPE", multiple=True, help="May be repeated.")
@click.option("--group", "groups", metavar="NAME", multiple=True, help="May be repeated.")
@click.option("--tool", metavar="NAME", help="As clients see it, or as its backend does.")
@click.option("--prompt", metavar="NAME")
@click.option("--resource", metavar="URI")
@click.option("--backend", metavar="NAME", help="Needed only if several have the name.")
@click.option("--arguments", type=_json_object, metavar="JSON", help="The call's arguments.")
def command(
    config: Path,
    token: str | None,
    tenant: str | None,
    user: str | None,
    client: str | None,
    scopes: tuple[str, ...],
    groups: tuple[str, ...],
    tool: str | None,
    prompt: str | None,
    resource: str | None,
    backend: str | None,
    arguments: Json | None,
) -> None:
    """Say why a token or a caller is, or is not, allowed a call. Exits with 1 if it is not."""
    targets: dict[Kind, str | None] = {"tools": tool, "prompts": prompt, "resources": resource}
    asked = [(kind, name) for kind, name in targets.items() if name is not None]
    if len(asked) > 1 or not (asked or token):
        raise click.UsageError("Give one of --tool, --prompt and --resource, or --token alone.")
    if token and (tenant or user or client or scopes or groups):
        raise click.UsageError("A token says who the caller is: give it, or describe a caller, not both.")
    settings = load_settings(config)
    if backend is not None and backend not in settings.backends:
        raise click.UsageError(f"There is no backend {backend!r}{nearest(backend, settings.backends)}")
    if token:
        caller = asyncio.run(_caller_of(sys.stdin.read() if token == "-" else token, settings))
    else:
        named = {
            key: value for key, value in {"tenant": tenant, "user": user, "client": client}.items() if value
        }
        caller = Caller(**named, scopes=frozenset(scopes), groups=frozenset(groups)).principal()  # type: ignore[arg-type]
    _say(f"Caller: {_described(caller)}")
    for kind, name in asked:
        policies = Policies.load(settings)
        owners = [
            pair for pair in _owners(kind, name, caller, settings, policies) if backend in (None, pair[0])
        ]
        if not owners and not backend:
            doubt = ", or the URI could be read in two ways" if kind == "resources" else ""
            _say(f"Denied by default deny: no backend's policy has an entry for {name}{doubt}.")
        questions = [Question(owner, kind, own, arguments or {}, caller) for owner, own in owners]
        questions = questions or [Question(backend, kind, name, {}, caller)] if backend else questions
        verdicts = [_explain(question, policies, settings) for question in questions]
        if kind == "resources" and len(owners) > 1:
            _say("These backends tie: the read goes to the one that lists the URI, or is refused.")
        raise SystemExit(0 if any(verdicts) else 1)


async def _caller_of(token: str, settings: Settings) -> Principal:
    from gateway.auth.authenticator import Authenticator
    from gateway.store.interface import StoreDown
    from gateway.store.opening import open_store

    store = await open_store(settings)
    authenticator = Authenticator(settings, store)
    try:
        try:
            await authenticator.revocations.exchange()
        except StoreDown:
            authenticator.revocations.known = True
            _say(f"Redis cannot be reached, so only the revocations in {settings.data_dir} are checked.")
        caller = await authenticator.explain(token.strip())
    except Refusal as refusal:
        _say(f"The token is refused ({refusal.status}): {refusal.detail or refusal.message}")
        raise SystemExit(1) from None
    finally:
        await authenticator.close()
        await store.close()
    _say(f"The token is valid, from {caller.issuer}.")
    return caller


def _owners(
    kind: Kind, name: str, caller: Principal, settings: Settings, policies: Policies
) -> list[tuple[str, str]]:
    """Each backend that the name may mean, with its own name for it. A client's name comes first."""
    if kind == "resources":
        return [(backend, name) for backend in policies.decide_resource(name, caller)[1]]
    by_public, by_own = [], []
    for backend, given in settings.backends.items():
        policy = policies.by_backend.get(backend)
        prefix = given.prefix_as(backend)
        known = [entry.key for entry in policy.entries(kind)] if policy else []
        known += [str(tool.get("name")) for tool in policies.pinned_tools(backend)]
        own = next(
            (own for own in (*known, name.removeprefix(prefix)) if public_name(prefix, own) == name), None
        )
        if own is not None:
            by_public.append((str(backend), own))
        if policy and policy.names[kind].find(name):
            by_own.append((str(backend), name))
    has_entry = [
        pair for pair in by_public if policies.decide(pair[0], kind, pair[1], caller).rule != "default deny"
    ]
    return has_entry or by_own or by_public


def _explain(question: Question, policies: Policies, settings: Settings) -> bool:
    backend, kind, name, _, caller = question
    outcome = trial(question, policies, settings)
    _say(f"{kind[:-1].capitalize()}: {name} of the backend {backend}")
    policy = policies.by_backend.get(backend)
    if policy and kind != "resources" and (entry := policy.names[kind].find(name)):
        _say(f"  {cite(entry.where)}: the entry {entry.key!r} matches")
    else:
        entries = policy.entries(kind) if policy else []
        entry = next((entry for entry in entries if cite(entry.where) == outcome.decision.rule), None)
    for grant in entry.grants if entry else ():
        if unmet := list(_unmet(grant, caller)):
            _say(f"  {cite(grant.where)}: this grant needs {' and '.join(unmet)}")
        if grant is outcome.decision.grant:
            break
    _say(f"{_VERDICTS[outcome.verdict]} by {outcome.rule}{': ' + outcome.why if outcome.why else '.'}")
    return outcome.sent is not None and _explain_sending(question, outcome, policies)


def _explain_sending(question: Question, outcome: Outcome, policies: Policies) -> bool:
    if outcome.sent != question.arguments:
        _say(f"  The backend gets: {encode(outcome.decision.as_shown(outcome.sent or {})).decode()}")
    pinned = [tool.get("name") for tool in policies.pinned_tools(question.backend)]
    if question.kind == "tools" and policies.lock and question.name not in pinned:
        _say(f"But it is withheld: {LOCK_NAME} does not hold it. Run `mcp-gateway pin`.")
        return False
    return True


def _unmet(grant: Grant, caller: Principal) -> Iterator[str]:
    if not grant.scopes <= caller.scopes:
        yield f"the scopes {_listed(grant.scopes - caller.scopes)}"
    held = {
        "groups": caller.groups or (),
        "tenants": [caller.tenant],
        "users": [caller.user],
        "clients": [caller.client],
    }
    for key, values in held.items():
        if (wanted := getattr(grant, key)) is not None and wanted.isdisjoint(values):
            yield f"one of the {key} {_listed(wanted)}"


def _described(caller: Principal) -> str:
    groups = "left out of the token for size" if caller.groups is None else _listed(caller.groups)
    client = f", client {caller.client}" if caller.client else ""
    scopes = _listed(caller.scopes)
    return f"tenant {caller.tenant}, user {caller.user}{client}, scopes {scopes}, groups {groups}"


def _listed(values: frozenset[str]) -> str:
    return f"[{', '.join(sorted(values))}]"


def _say(text: str) -> None:
    click.echo(printable(text))
