"""`mcp-gateway explain`."""

import asyncio
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import click
import msgspec

from gateway.app.command_auth import open_authenticator
from gateway.auth.tokens.people import Person, claims_without_secrets
from gateway.base.claims import pack_claims
from gateway.base.principal import Principal
from gateway.cli.explain_text import caller_line, explanation_lines
from gateway.cli.live import ask_backends
from gateway.cli.options import claims_option, config_option
from gateway.cli.printing import as_age, command_error, print_line
from gateway.cli.running import note_on_files_in_force
from gateway.cli.users import look_up
from gateway.config.issuers import with_implied_scopes
from gateway.config.reader import nearest
from gateway.config.settings import Settings
from gateway.config.stand_ins import KEYS_FOR_TOKENS, StandIns
from gateway.ops.explain_call import Explainer
from gateway.ops.explain_caller import explain_caller, explain_token
from gateway.ops.inventory import Inventory, InventoryFailure, default_tenant
from gateway.ops.loading import load_policies_without_secrets, load_settings_without_secrets
from gateway.ops.switch_list import read_disabled
from gateway.ops.users import last_known_caller
from gateway.policy.document import DescribedCaller, Kind
from gateway.policy.endpoints import endpoint_of, endpoints_of
from gateway.protocol.messages import Json, decode


def _json_object(text: str) -> Json:
    value = decode(text.encode())
    if type(value) is not dict:
        raise ValueError('give a JSON object, such as {"path": "/srv/a.txt"}')
    return value


@click.command()
@config_option
@click.option(
    "--token",
    metavar="TOKEN",
    help="A token to validate and use as the caller. With -, it is read from standard input.",
)
@click.option("--tenant", metavar="NAME", help="The caller's tenant. The default is the config's first.")
@click.option("--user", metavar="ID|NAME", help="The caller, by id or by name.")
@click.option("--client", metavar="ID", help="The caller's OAuth client.")
@click.option(
    "--scope", "scopes", metavar="SCOPE", multiple=True, help="A scope of the caller. May be repeated."
)
@click.option(
    "--group", "groups", metavar="NAME", multiple=True, help="A group of the caller. May be repeated."
)
@claims_option
@click.option(
    "--tool", metavar="NAME", help="The tool, by the name that clients see or by the backend's own."
)
@click.option("--prompt", metavar="NAME", help="The prompt to get, in place of a tool.")
@click.option("--resource", metavar="URI", help="The resource to read, in place of a tool.")
@click.option("--backend", metavar="NAME", help="The backend to ask about, if several have that name.")
@click.option(
    "--endpoint",
    metavar="NAME",
    default="",
    help="The endpoint that is called, or a backend's name for its own URL.",
)
@click.option("--arguments", type=_json_object, metavar="JSON", help="The call's arguments.")
@click.option(
    "--after",
    metavar="TOOL",
    multiple=True,
    help="A tool that was called before, for flow rules. May be repeated.",
)
@click.option("--offline", is_flag=True, help="Ask neither the backend nor Redis about the call.")
def command(
    config: Path,
    token: str | None,
    tenant: str | None,
    user: str | None,
    client: str | None,
    scopes: tuple[str, ...],
    groups: tuple[str, ...],
    claims: Json,
    tool: str | None,
    prompt: str | None,
    resource: str | None,
    backend: str | None,
    endpoint: str,
    arguments: Json | None,
    after: tuple[str, ...],
    offline: bool,
) -> None:
    """Say why a token or a caller is, or is not, allowed a call. Exits with 1 if it is not."""
    options: dict[Kind, str | None] = {"tools": tool, "prompts": prompt, "resources": resource}
    targets = [(kind, name) for kind, name in options.items() if name is not None]
    if len(targets) > 1 or not (targets or token):
        raise click.UsageError("Give one of --tool, --prompt and --resource, or --token alone.")
    if token and (tenant or user or client or scopes or groups or claims):
        raise click.UsageError("A token says who the caller is: give it, or describe a caller, not both.")
    settings, stand_ins = load_settings_without_secrets(config)
    if token and (needed := stand_ins.names_under(*KEYS_FOR_TOKENS)):
        raise command_error(f"To validate a token, set: {', '.join(needed)}")
    offline = offline or bool(stand_ins.names_under(*KEYS_FOR_TOKENS))
    if offline and not token:
        settings = msgspec.structs.replace(settings, redis=None)
    if backend is not None and backend not in settings.backends:
        raise click.UsageError(f"There is no backend {backend!r}{nearest(backend, settings.backends)}")
    if endpoint and endpoint not in (endpoints := endpoints_of(settings)):
        raise click.UsageError(f"There is no endpoint {endpoint!r}{nearest(endpoint, endpoints)}")
    if token:
        caller = asyncio.run(_check_token(sys.stdin.read() if token == "-" else token, settings, endpoint))
        if caller is None:
            raise SystemExit(1)
    else:
        given = {"tenant": tenant or default_tenant(settings), "user": user, "client": client}
        named = {key: value for key, value in given.items() if value}
        caller = DescribedCaller(**named, scopes=frozenset(scopes), groups=frozenset(groups)).principal()  # type: ignore[arg-type]
        caller = msgspec.structs.replace(caller, claims=pack_claims(claims), endpoint=endpoint)
        caller = with_implied_scopes(caller, settings.issuers)
        if user and (person := asyncio.run(look_up(settings, tenant, user))):
            caller = _as_last_seen(caller, person)
        elif user and not (groups or scopes or claims):
            print_line(
                f"No user with the id or name {user!r} is on record, so no groups are assumed. "
                "Check the spelling, or give --group."
            )
        if not asyncio.run(_check_caller(caller, settings, check_tenant=tenant is not None)):
            raise SystemExit(1)
    if not targets:
        if (called := endpoint_of(caller, settings)) and (refusal := called.refusal(caller)):
            print_line(f"Denied by {refusal.rule}: {refusal.why}")
            raise SystemExit(1)
        return
    kind, name = targets[0]
    policies = load_policies_without_secrets(settings, stand_ins)
    ask_backend = None if offline else partial(_ask_backend, settings, stand_ins)
    explainer = Explainer(settings, policies, ask_backend, read_disabled(settings.data_dir))
    with stand_ins if offline else nullcontext():
        explanation = asyncio.run(explainer.explain(caller, kind, name, arguments, backend, after))
    for line in explanation_lines(explanation):
        print_line(line)
    if names := stand_ins.names():
        print_line(f"Not set here, so made-up values were used: {', '.join(names)}")
    if note := note_on_files_in_force(settings):
        print_line(f"Note: {note}")
    raise SystemExit(0 if explanation.allowed else 1)


def _as_last_seen(described: Principal, person: Person) -> Principal:
    """Takes from the person's latest token whatever the options have not given, and says so."""
    known = last_known_caller(person)
    taken = [key for key in ("groups", "scopes", "claims", "client") if not getattr(described, key)]
    if taken:
        when = as_age(person.last_call)
        print_line(f"Using the last known {', '.join(taken)} of this user, from their call {when}.")
    return msgspec.structs.replace(
        described, **{key: getattr(known, key) for key in ("tenant", "user", "name", *taken)}
    )


async def _check_token(token: str, settings: Settings, endpoint: str) -> Principal | None:
    """Prints whether the token is valid, and returns its caller if so."""
    async with open_authenticator(settings) as authenticator:
        result = await explain_token(token, authenticator, endpoint)
    if result.redis_unreachable:
        _print_redis_warning(settings)
    if result.caller is None:
        print_line(f"The token is refused ({result.status}): {result.why}")
    else:
        print_line(f"The token is valid, from {result.caller.issuer}.")
        print_line(caller_line(result.caller))
        print_line(f"Claims that policies can use: {claims_without_secrets(result.caller)}")
    return result.caller


async def _check_caller(caller: Principal, settings: Settings, *, check_tenant: bool) -> bool:
    """Prints the described caller, and returns whether a token of theirs would be accepted."""
    print_line(caller_line(caller))
    result = await explain_caller(
        caller, settings, partial(open_authenticator, settings), check_tenant=check_tenant
    )
    if result.redis_unreachable:
        _print_redis_warning(settings)
    if result.revocations_error:
        print_line(f"Revocations are not checked: {result.revocations_error}")
    if result.verdict == "no_issuer":
        print_line(f"Denied: no issuer has the tenant {caller.tenant}.")
    elif result.verdict == "revoked":
        print_line("Denied: this caller is revoked.")
    return result.verdict == "accepted"


def _print_redis_warning(settings: Settings) -> None:
    print_line(f"Redis cannot be reached, so only the revocations in {settings.data_dir} are checked.")


async def _ask_backend(
    settings: Settings, stand_ins: StandIns, backend: str, caller: Principal
) -> Inventory | InventoryFailure:
    if names := stand_ins.names_under(f"backends.{backend}"):
        return InventoryFailure("not_set", f"it needs {', '.join(names)}")
    only_this = {name: each for name, each in settings.backends.items() if name == backend}
    settings = msgspec.structs.replace(settings, backends=only_this)
    inventories = await ask_backends(settings, caller.tenant, caller.user)
    return inventories[backend]
