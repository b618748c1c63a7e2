"""The wire format between replicas. Changing a line here breaks a rolling upgrade."""

import json

import pytest

from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.cluster import messages as m
from gateway.protocol.messages import encode

ALICE = InstanceKey("acme", "alice")
FORWARD = {"sender": "r1", "number": 7}
CALL = m.CallContent(
    method="tools/call",
    params={"name": "echo"},
    credentials={},
    capabilities={},
    log_level=None,
    session="s",
    param_headers=None,
)
# Each message, with its topic and the fields that a reader of format 1 needs.
SAMPLES = [
    (m.ContactLost(replica="r1"), "lost", '{"replica": "r1"}'),
    (m.ReplicaLeaving(), "leaving", "{}"),
    (m.ReplicaListening(listeners=[("10.0.0.2", 8080)]), "listening", '{"listeners": [["10.0.0.2", 8080]]}'),
    (m.ReceiptRequest(**FORWARD), "receipt_request", '{"sender": "r1", "number": 7}'),
    (m.Receipt(**FORWARD), "receipt", '{"sender": "r1", "number": 7}'),
    (
        m.InstanceChanged(backend="b", instance_key=ALICE, change="tools"),
        "instance",
        '{"backend": "b", "owner": ["acme", "alice", ""], "change": "tools"}',
    ),
    (
        m.AccountStored(key=("acme", "alice", "b"), replaced=True, ended=1.5),
        "account",
        '{"key": ["acme", "alice", "b"], "replaced": true, "ended": 1.5}',
    ),
    (m.SignInEnded(sign_in="s"), "sign-in", '{"sign_in": "s"}'),
    (
        m.ReplicaQuestion(sender="r", number=1, name="ps", content={}),
        "question",
        '{"sender": "r", "number": 1, "name": "ps", "content": {}}',
    ),
    (
        m.ReplicaAnswer(sender="r", number=1, content=[]),
        "answer",
        '{"sender": "r", "number": 1, "content": [], "error": ""}',
    ),
    (m.ApprovalChanged(id="0f"), "approval", '{"id": "0f"}'),
    (
        m.SessionNotification(session="s", notification={"method": "n"}),
        "session",
        '{"session": "s", "deliver": {"method": "n"}}',
    ),
    (m.SessionAnswer(session="s", answer={"id": "q"}), "session", '{"session": "s", "answer": {"id": "q"}}'),
    (m.SessionCancellation(session="s", request_id=0), "session", '{"session": "s", "cancel": 0}'),
    (m.SessionStreamOpened(session="s", stream_id="g"), "session", '{"session": "s", "stream": "g"}'),
    (m.SessionEnded(session="s"), "session", '{"session": "s", "end": true}'),
    (m.LogLevelSet(session="s", log_level="debug"), "session", '{"session": "s", "log_level": "debug"}'),
    (
        m.ResourceSubscribed(session="s", uri="x:y", stored=True),
        "session",
        '{"session": "s", "subscribe": "x:y", "stored": true}',
    ),
    (m.ResourceUnsubscribed(session="s", uri="x:y"), "session", '{"session": "s", "unsubscribe": "x:y"}'),
    (
        m.ForwardedCall(
            **FORWARD,
            backend="b",
            instance_key=ALICE,
            caller=Principal(tenant="acme", user="alice").without_rights(),
            call=CALL,
        ),
        "forward",
        """{"from": "r1", "number": 7, "backend": "b", "owner": ["acme", "alice", ""],
            "caller": {"tenant": "acme", "user": "alice", "scopes": [], "groups": null, "expires": 0},
            "call": {"method": "tools/call", "params": {"name": "echo"}, "credentials": {},
                     "capabilities": {}, "log_level": null, "session": "s", "mirrored": null}}""",
    ),
    (m.ForwardedCancellation(**FORWARD), "forward", '{"from": "r1", "number": 7, "cancel": true}'),
    (
        m.ForwardedNotification(**FORWARD, notification={"method": "n"}, ticket=""),
        "forward",
        '{"from": "r1", "number": 7, "notification": {"method": "n"}, "ticket": ""}',
    ),
    (
        m.ForwardedPart(sender="r1", transfer=3, size=9, data=b"{"),
        "part",
        '{"sender": "r1", "transfer": 3, "size": 9, "data": "ew=="}',
    ),
    (m.ForwardedResult(**FORWARD, result={}), "forward", '{"from": "r1", "number": 7, "result": {}}'),
    (
        m.ForwardedError(**FORWARD, kind="Failure", error=m.ErrorContent(code=-1, message="No.")),
        "forward",
        '{"from": "r1", "number": 7, "kind": "Failure", "error": {"code": -1, "message": "No."}}',
    ),
]


def assert_includes(written, needed):
    """A release may add fields."""
    if isinstance(needed, dict):
        for key, value in needed.items():
            assert_includes(written[key], value)
    else:
        assert written == needed


@pytest.mark.parametrize(
    ("message", "topic", "text"), SAMPLES, ids=[type(row[0]).__name__ for row in SAMPLES]
)
def test_a_message_is_written_and_read_in_format_1(message, topic, text):
    written = json.loads(encode(message))
    assert m.topic_of(message) == topic
    assert written["version"] == 1
    assert_includes(written, json.loads(text))
    assert m.read_message(topic, written) == message
    assert m.read_message(topic, json.loads(text)) == message
    assert m.read_message(topic, written | {"added_later": 1}) == message


def test_every_kind_of_message_has_a_sample():
    kinds = [kind for kind in vars(m).values() if isinstance(kind, type) and issubclass(kind, m.Message)]
    assert {type(row[0]) for row in SAMPLES} == {kind for kind in kinds if not kind.__subclasses__()}


def test_a_newer_version_is_not_guessed_at():
    with pytest.raises(m.NewerFormat):
        m.read_message("lost", {"version": m.VERSION + 1, "replica": "r1"})


def test_an_unknown_kind_is_ignored():
    assert m.read_message("added_later", {"version": 1}) is None
    assert m.read_message("session", {"version": 1, "session": "s", "added_later": True}) is None
