"""The state of a call that takes several rounds. The client carries it, sealed, as `requestState`."""

import hashlib
import secrets
import time

import msgspec

from gateway.base.sealing import Sealer
from gateway.catalog.routing import Target
from gateway.cluster.store import Store
from gateway.pipeline.params import arguments_in
from gateway.pipeline.request import Request
from gateway.protocol.errors import Failure, Refusal
from gateway.protocol.messages import canonical, encode
from gateway.telemetry.record import Approver
from gateway.workers.pool import workers

MAX_ROUNDS = 100
MAX_OPEN_STATES = 256
"""Single-use states of one user. Past it, the oldest stops working."""


class RequestState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one round tells the next. A state that an earlier release sealed must still open."""

    backend: str | None = None
    """The backend's own `requestState`."""
    rounds: int = 0
    """How many rounds the backend has answered."""
    spent: float = 0
    """Seconds of the call's time limit."""
    approved: bool = False
    confirming: bool = False
    """Whether the question is the gateway's own request for approval."""
    linked: bool = False
    """Whether the question is the link to the call's page, where alone it can be confirmed."""
    in_browser: bool = False
    """Whether the user has confirmed the call there."""
    approval: str = ""
    approved_by: tuple[Approver, ...] = ()
    """This and `approval` are for the audit line of each later round."""
    rewritten: str = ""
    """A digest of the arguments that were shown and of who must approve, unless the policy added nothing."""
    set_secrets: frozenset[str] = frozenset()
    """The secrets that the policy's `set` has sent, which may be replaced before the last round."""
    nonce: str = ""
    """If set, the state opens only once."""
    expires: float = 0


FIRST_ROUND = RequestState()


class RequestStates:
    """A sealed state opens only for the same user, endpoint, backend, method, name and arguments."""

    def __init__(self, store: Store, sealer: Sealer) -> None:
        self._store = store
        self._sealer = sealer

    async def seal(self, request: Request, target: Target, state: RequestState) -> str:
        if state.rounds > MAX_ROUNDS:
            raise Failure("rounds", f"The backend still had questions after {MAX_ROUNDS} rounds.")
        lifetime, nonce = request.limits.input_timeout, ""
        # If such a state could be replayed, one approval or one share of a rate would serve many calls.
        # So would one pass of the flow rules, which judge only the first round.
        has_rate = target.decision.grant.rate or target.backend.settings.rate
        if state.confirming or state.approved or has_rate or target.decision.labels.is_risky:
            nonce = secrets.token_urlsafe(12)
            await self._store.put(self._namespace(request), nonce, b"", lifetime, MAX_OPEN_STATES)
        state = msgspec.structs.replace(state, nonce=nonce, expires=time.time() + lifetime)
        return self._sealer.seal_text(encode(state), *await self._binding(request, target))

    async def open(self, request: Request, target: Target) -> RequestState:
        sealed = request.params["requestState"]
        binding = await self._binding(request, target)
        plain = self._sealer.open_text(sealed, *binding) if isinstance(sealed, str) else None
        state = msgspec.json.decode(plain, type=RequestState) if plain else None
        if (
            state is None
            or state.expires < time.time()
            or (state.nonce and not await self._store.delete(self._namespace(request), state.nonce))
        ):
            raise Refusal(
                "request_state", "This requestState is invalid, used or expired. Start the call again."
            )
        return state

    def _namespace(self, request: Request) -> str:
        """A store that was restored from a snapshot may hold used nonces. Its new epoch hides them."""
        return f"states/{self._store.epoch}/{request.caller.key}"

    async def _binding(self, request: Request, target: Target) -> tuple[str, ...]:
        digest = await workers.run_if_slow(request.caller, _digest, request.params.get("arguments"))
        return (
            "state",
            request.caller.key_at_endpoint,
            target.backend.name,
            request.method,
            target.name,
            digest,
        )


def _digest(given: object) -> str:
    return hashlib.sha256(canonical(arguments_in(given))).hexdigest()
