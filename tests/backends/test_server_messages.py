"""Which call gets a legacy backend's question or log line, when the message itself does not say."""

from types import SimpleNamespace

import pytest

from gateway.backends.adapter import Adapter
from gateway.backends.call import Call
from gateway.backends.connection import RpcConnection
from gateway.backends.legacy.parking import InteractiveCall
from gateway.backends.legacy.server_messages import ServerMessageRouter
from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.config.settings import Limits
from gateway.protocol import questions


class Instance:
    """One user's instance, with a real connection and router, and a transport that only records."""

    def __init__(self):
        self.refusals, self.session_messages = [], []
        self.connection = RpcConnection(SimpleNamespace(send_one_way=self.refusals.append))
        self.adapter = Adapter(self.connection, {})
        self.adapter.key = InstanceKey("acme", "alice")
        self.router = self.connection.handler = ServerMessageRouter(
            self.adapter, {"elicitation"}, lambda *sent: self.session_messages.append(sent)
        )

    def begin(self, tool="t", client="app", notifications=None, **fields):
        def notify(message):
            if notifications is not None:
                notifications.append(message)
            return True

        caller = Principal(tenant="acme", user="alice", client=client)
        fields = {"capabilities": {"elicitation": {}}, "notify": notify} | fields
        call = Call(self.adapter.key, caller, "tools/call", {"name": tool}, Limits(), {}, **fields)
        interactive = InteractiveCall(call, continue_with=None)
        self.connection.register(interactive)
        return interactive

    def end(self, interactive):
        del self.connection.open[interactive.id]
        self.router.on_call_ended(interactive)

    def ask(self, request_id, during=None, method="elicitation/create"):
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": {"message": "?"}}
        self.connection.received(message, during and during.id)

    def notify(self, name, **params):
        self.connection.received({"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params})

    @property
    def refused(self):
        return [refusal["id"] for refusal in self.refusals]


@pytest.fixture
def instance():
    return Instance()


def asked(interactive):
    return [question["id"] for question in interactive.questions.values()]


async def test_a_question_goes_to_the_call_on_whose_stream_it_came(instance):
    first, second = instance.begin(), instance.begin(client="another")
    instance.ask("q", during=second)
    assert asked(first) == []
    assert asked(second) == ["q"]


async def test_a_question_is_refused_if_it_could_reach_the_wrong_person(instance):
    instance.ask("no call")
    first, second = instance.begin(), instance.begin(client="another")
    instance.ask("two clients")
    instance.end(second)
    instance.adapter.key = InstanceKey("acme")
    instance.ask("shared instance")
    assert instance.refused == ["no call", "two clients", "shared instance"]
    assert asked(first) == []


async def test_questions_are_spread_over_one_clients_calls(instance):
    calls = [instance.begin(), instance.begin()]
    instance.ask("a")
    instance.ask("b")
    assert sorted(map(asked, calls)) == [["a"], ["b"]]


async def test_a_tool_that_has_run_without_asking_is_the_last_guess(instance):
    instance.end(instance.begin("quiet"))
    quiet, other = instance.begin("quiet"), instance.begin("other")
    instance.ask("q")
    assert asked(quiet) == []
    assert asked(other) == ["q"]


async def test_a_guessed_question_moves_on_when_its_call_ends(instance):
    calls = [instance.begin(), instance.begin()]
    instance.ask("q")
    other, guessed = sorted(calls, key=asked)
    instance.end(guessed)
    assert asked(other) == ["q"]
    assert instance.refused == []
    instance.end(other)
    assert instance.refused == ["q"]


async def test_a_guessed_question_does_not_move_to_a_call_that_redacts_less(instance):
    plain, strict = instance.begin(), instance.begin(detectors=frozenset({"email"}))
    instance.ask("q")
    strict.parked = True
    instance.connection.received({"jsonrpc": "2.0", "id": strict.id, "result": {}})
    assert asked(strict) == ["q"]
    instance.router.on_call_ended(strict)
    assert asked(plain) == []
    assert instance.refused == ["q"]


async def test_a_log_line_that_may_be_a_cancelled_calls_is_redacted_no_less(instance):
    plain_got, strict_got = [], []
    instance.begin(notifications=plain_got, log_level="info")
    cancelled = instance.begin(detectors=frozenset({"email"}))
    instance.connection.cancel(cancelled)
    instance.router.on_call_abandoned(cancelled)
    instance.notify("message", level="error", data="ann@example.com")
    instance.begin(notifications=strict_got, log_level="info", detectors=frozenset({"email"}))
    instance.notify("message", level="error", data="ann@example.com")
    assert plain_got == []
    assert len(strict_got) == 1


async def test_a_question_that_was_not_guessed_ends_with_its_call(instance):
    first = instance.begin()
    instance.ask("q")
    later = instance.begin()
    instance.end(first)
    assert asked(later) == []
    assert instance.refused == ["q"]


async def test_a_message_goes_only_to_a_call_that_redacts_all_that_the_others_do(instance):
    plain_got, strict_got = [], []
    instance.begin(notifications=plain_got, log_level="info")
    strict = instance.begin(notifications=strict_got, log_level="info", detectors=frozenset({"email"}))
    instance.ask("q")
    instance.notify("message", level="error", data="x")
    assert asked(strict) == ["q"]
    assert [message["params"]["data"] for message in strict_got] == ["x"]
    assert plain_got == []

    instance.begin(detectors=frozenset({"ssn"}))
    instance.ask("no call redacts both")
    assert instance.refused == ["no call redacts both"]


async def test_a_question_that_cannot_be_answered_is_refused(instance):
    got = []
    instance.begin(notifications=got, capabilities={})
    instance.ask("not relayed", method="roots/list")
    instance.ask("not declared")
    assert instance.refused == ["not relayed", "not declared"]
    assert [message["method"] for message in got] == [questions.UNANSWERABLE]


async def test_open_questions_are_bounded_and_can_be_withdrawn(instance):
    got = []
    call = instance.begin(notifications=got)
    for number in range(questions.MAX_QUESTIONS + 1):
        instance.ask(number)
    assert instance.refused == [questions.MAX_QUESTIONS]
    instance.notify("cancelled", requestId=0)
    assert asked(call) == list(range(1, questions.MAX_QUESTIONS))
    assert [message["method"] for message in got] == [questions.WITHDRAWN]


def test_a_completed_elicitation_is_reported_once_to_its_own_session(instance):
    instance.router.expect_completions({"key": {"params": {"elicitationId": "e"}}}, "session")
    for name in ("unknown", "e", "e"):
        instance.notify("elicitation/complete", elicitationId=name)
    [(session, message)] = instance.session_messages
    assert session == "session"
    assert message["params"] == {"elicitationId": "e"}
