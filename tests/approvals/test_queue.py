"""The queue and its pages' rules on time, in process."""

import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from msgspec.structs import replace

from gateway.auth.tokens.authenticator import Authenticator
from gateway.base.sealing import Sealer
from gateway.cluster.memory import MemoryStore
from gateway.cluster.tables import FileTable
from gateway.config.settings import load_settings
from gateway.console.approvals import ApprovalPages
from gateway.pipeline.approvals import queue as queue_module
from gateway.pipeline.approvals.announcing import Announcer, announcement
from gateway.pipeline.approvals.queue import ApprovalQueue, new_request_id
from gateway.pipeline.approvals.records import ApprovalRequest
from gateway.pipeline.posting import Poster
from gateway.protocol.errors import Failure, Refusal
from gateway.telemetry.auditor import AuditEntry
from tests.policy.helpers import ANN, caller, write
from tests.support.waiting import eventually

BOB = caller(user="bob", groups=["managers"])
SEALER = Sealer(["a secret of thirty-two characters"])


def request_of(who=ANN, **fields):
    now, request_id = time.time(), new_request_id()
    request = ApprovalRequest(
        id=request_id,
        fingerprint=request_id,
        caller=who.without_rights(),
        backend="crm",
        method="tools/call",
        name="delete",
        arguments="{}",
        created=now,
        within=60,
        expires=now + 60,
        approver_groups=(("managers",),),
    )
    return replace(request, **fields)


@pytest.fixture
async def queue(tmp_path):
    settings, store = load_settings(write(tmp_path)), MemoryStore()
    authenticator = Authenticator(settings, store)
    silent = SimpleNamespace(announce=lambda request, link: None)
    yield ApprovalQueue(SimpleNamespace(settings=settings), store, SEALER, authenticator, silent)
    await authenticator.close()


def let_time_pass(monkeypatch, seconds):
    later = time.time() + seconds
    monkeypatch.setattr(queue_module, "time", SimpleNamespace(time=lambda: later, monotonic=time.monotonic))


async def test_each_bound_refuses_and_evicts_nothing(queue, monkeypatch):
    for name, bound in {"USER_REQUESTS": 2, "TENANT_REQUESTS": 3, "ALL_REQUESTS": 4}.items():
        monkeypatch.setattr(queue_module, name, bound)
    first = await queue.add(request_of())
    await queue.add(request_of())
    assert (await queue.add(request_of(fingerprint=first.fingerprint))).id == first.id
    with pytest.raises(Failure, match="this user already has 2"):
        await queue.add(request_of())
    await queue.add(request_of(BOB))
    with pytest.raises(Failure, match="this organization already has 3"):
        await queue.add(request_of(BOB))
    await queue.add(request_of(caller("globex")))
    with pytest.raises(Failure, match="this gateway already has 4"):
        await queue.add(request_of(caller("initech")))
    assert len(await queue.of_tenant(None)) == 4

    let_time_pass(monkeypatch, 61)
    await queue.add(request_of(expires=time.time() + 600))
    assert len(await queue.of_tenant(None)) == 1


async def test_within_bounds_the_decision_and_then_the_use(queue, monkeypatch):
    late, timely = await queue.add(request_of()), await queue.add(request_of())
    let_time_pass(monkeypatch, 50)
    await queue.decide(timely, BOB, True)
    let_time_pass(monkeypatch, 100)
    with pytest.raises(Refusal, match="expired"):
        await queue.decide(late, BOB, True)
    assert (await queue.get(timely.id)).status == "approved"
    let_time_pass(monkeypatch, 120)
    assert await queue.get(timely.id) is None


async def test_an_approval_that_was_taken_back_cannot_be_used(queue):
    request = await queue.add(request_of())
    approved = await queue.decide(request, BOB, True)
    await queue.decide(request, BOB, False)
    assert not await queue.remove(approved)
    with pytest.raises(Refusal, match="already been denied"):
        await queue.decide(request, BOB, True)


async def test_someone_whose_groups_are_unknown_approves_nothing(queue):
    with pytest.raises(Refusal):
        await queue.decide(await queue.add(request_of()), caller(user="bob", groups=None), True)


async def test_a_yes_needs_a_recent_sign_in_and_a_no_does_not(queue):
    request, form = await queue.add(request_of()), {"choice": "approve"}
    asked_for = []

    async def read_form(_):
        return SimpleNamespace(caller=BOB, signed_in_at=time.time() - 601), form

    async def require(_, max_age):
        asked_for.append(max_age)
        raise Refusal("signed_out", "")

    sessions = SimpleNamespace(read_form=read_form, require=require)
    _, show, decide = (route.endpoint for route in ApprovalPages("https://gw.test", queue, sessions).routes())
    posted = SimpleNamespace(scope={"audit": AuditEntry.unwritten()}, path_params={"id": request.id})
    await show(posted)
    assert asked_for == [300]
    assert (await decide(posted)).status_code == 403
    assert (await queue.get(request.id)).status == "pending"
    form["choice"] = "deny"
    await decide(posted)
    assert (await queue.get(request.id)).status == "denied"


async def test_a_stored_sample_opens(queue, tmp_path):
    key = "822b33ad87c148a0:8670d35fc908d342:00112233445566aa"
    sample = b"""{"version":1,"id":"00112233445566aa","fingerprint":"f",
        "caller":{"tenant":"acme","user":"ann"},
        "backend":"crm","method":"tools/call","name":"delete","arguments":"{}","reasons":[],"created":1.0,
        "within":900.0,"expires":99999999999.0,"awaits_caller":false,"confirmed_in":"client",
        "approver_groups":[["managers"]],"denial":null,"epoch":"",
        "approvals":[{"person":{"tenant":"acme","user":"bob"},"time":2.0,"covers":[0]}]}"""
    await FileTable(tmp_path / "data", "approvals").swap(key, None, SEALER.seal(sample, "approval", key))
    assert (await queue.find_call(ANN, "f")).status == "approved"


def test_names_cannot_become_mentions_links_or_lines_in_a_chat():
    hostile = replace(ANN, name="<!channel>\n`<https://evil.example|Approve>`")
    text = announcement(request_of(hostile), "https://gw.test/approvals/1")
    assert text.startswith("`&lt;!channel&gt; '&lt;https://evil.example|Approve&gt;'` of `acme`")
    assert "salary" not in announcement(request_of(method="resources/read", name="file:///salary"), "")


async def test_an_announcement_is_tried_again_and_its_url_is_never_logged(service, caplog):
    statuses = iter([503, 404])
    service.answer = lambda posted: web.Response(status=next(statuses))
    approvals, poster = SimpleNamespace(notify=f"{service.url}/hunter2"), Poster()
    Announcer(SimpleNamespace(settings=SimpleNamespace(approvals=approvals)), poster).announce(
        request_of(), ""
    )
    await eventually(lambda: "HTTP 404" in caplog.text)
    await poster.close()
    assert len(service.posted) == 2
    assert "hunter2" not in caplog.text
