"""What a step is, and the call that the steps work on."""

from collections.abc import Awaitable
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.base.principal import Principal
from gateway.catalog.routing import Router, Target
from gateway.cluster.store import Store
from gateway.config.flows import FlowAction
from gateway.pipeline.approvals.queue import ApprovalQueue
from gateway.pipeline.checks.asking import OutsideChecks
from gateway.pipeline.flows.tracker import FlowTracker
from gateway.pipeline.request import Request, Result
from gateway.pipeline.request_state import FIRST_ROUND, RequestState, RequestStates
from gateway.pipeline.sending import BackendAnswer, Sender
from gateway.pipeline.task_ids import TaskIds
from gateway.policy.decision import Decision
from gateway.policy.flows import NO_MARKS, Flow, Marks
from gateway.policy.live_config import LiveConfig
from gateway.policy.stubs import CheckStub
from gateway.protocol.messages import Json
from gateway.protocol.schemas import Schema
from gateway.workers.unparsed import Unparsed

_NO_SECRETS: frozenset[str] = frozenset()


class Confirmation(NamedTuple):
    """One reason why the user must confirm a call."""

    reason: str = ""
    """Whole sentences, which the user is shown above the arguments. A grant's `confirm` gives none."""
    in_browser: bool = False
    """If so, an answer that the client gives does not count."""


class ProposedCall(msgspec.Struct):
    """What a decision on a call may depend on. A dry run has all of this, and nothing more."""

    caller: Principal
    decision: Decision
    arguments: Json | Raw
    """The client's, until `CheckArguments` replaces them with those to be sent. Large ones are then held as
    JSON text, which takes a tenth of the memory while the call waits."""
    definition: Json | None = None
    """The definition of the tool or prompt, with its flaws repaired, if it is known."""
    input_schema: Schema | None = None
    enforces_schema: bool = True
    """If not, the schema only guides the conversion of arguments."""
    data_folder: str = ""
    """What `{data}` stands for, if the policy uses it."""
    partial: bool = False
    """True when `explain` is given no arguments, so that none is demanded."""
    marks: Marks = NO_MARKS
    """What the caller's model has read. A live call has them only if its labels make them matter."""
    flow_action: FlowAction = "confirm"
    flow: Flow | None = None
    """The flow rule that covers the call. `ApplyFlowRules` sets it."""
    confirmations: tuple[Confirmation, ...] = ()
    """`Approve` asks the user once for all of them."""
    stubbed_checks: dict[str, CheckStub] | None = None
    """In a policy test, what the outside checks would answer."""

    @property
    def needs_confirmation(self) -> bool:
        return bool(self.confirmations)

    def require_confirmation(self, reason: str = "", *, in_browser: bool = False) -> None:
        """For the `decide` or `run` of any step up to `Approve`."""
        self.confirmations += (Confirmation(reason, in_browser),)

    def parsed_arguments(self) -> Json:
        """They may be large, so a live call must ask for them only in a job of `workers.run_if_slow`."""
        if isinstance(self.arguments, Raw):
            return Unparsed(memoryview(self.arguments)).parse()
        return self.arguments


class LiveCall:
    """One round of a client's call. Each field is set by the step that is named beside it."""

    __slots__ = (
        "answer",
        "headers",
        "params",
        "proposed",
        "reply",
        "request",
        "secrets_set",
        "state",
        "target",
    )

    target: Target  # Route
    proposed: ProposedCall  # Route
    params: Json  # CheckArguments. These are what the backend is sent.
    headers: dict[str, str] | None  # CheckArguments. These repeat some arguments, if the tool asks for that.
    secrets_set: frozenset[str]  # CheckArguments. The policy's `set` has put these among the arguments.
    state: RequestState  # Resume
    answer: BackendAnswer  # Send
    reply: Result | None  # Filter, or an earlier step, which thereby ends the round.

    def __init__(self, request: Request) -> None:
        self.request = request
        self.state = FIRST_ROUND
        self.secrets_set = _NO_SECRETS
        self.headers = self.reply = None


class StartOver(Exception):
    """A step has waited, and what it waited for has come. The policy may have changed in the meantime."""


class StepServices(msgspec.Struct, frozen=True):
    """The parts of the gateway that steps use."""

    config: LiveConfig
    store: Store
    router: Router
    states: RequestStates
    sender: Sender
    task_ids: TaskIds
    checks: OutsideChecks
    approvals: ApprovalQueue
    flows: FlowTracker


class Step:
    """One stage of a call. It refuses the call by raising Failure or Refusal.

    Put what follows from the policy alone in `decide`, which `explain` and policy tests run too. Put what
    needs the client, the store or the backend in `run`.
    """

    def __init__(self, services: StepServices) -> None:
        self.services = services

    @staticmethod
    def decide(call: ProposedCall) -> None:
        """Must do no I/O."""

    def run(self, call: LiveCall) -> Awaitable[None] | None:
        """A step that overrides both methods calls `decide` from here.

        It may be an `async def`. A step that few calls need is a plain `def` instead, which returns None
        for the others, and so spares them a coroutine.
        """
        self.decide(call.proposed)
        return None
