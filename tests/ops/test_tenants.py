"""The operator of one tenant sees and changes nothing of another. The gateway runs in the test's process."""

import asyncio
import time
from contextlib import closing

import pytest

from gateway.app.assembly import Gateway
from gateway.auth.tokens.people import People
from gateway.auth.tokens.revocations import BY_TENANT, Revocation, Revocations
from gateway.base.principal import Principal
from gateway.cluster.memory import MemoryStore
from gateway.config.history import HistorySettings
from gateway.config.settings import load_settings
from gateway.ops import reports
from gateway.ops.errors import OperationError
from gateway.ops.operator import Operator, OutOfReach
from gateway.policy.live_config import LiveConfig
from gateway.policy.policies import Policies
from gateway.protocol.messages import encode
from gateway.telemetry.audit import AuditLog
from gateway.telemetry.history.writing import HistoryWriter
from tests.ops.test_history import line

CONFIG = """
url: http://127.0.0.1:1/mcp
issuers: [{issuer: local}]
backends:
  crm: {command: "true"}
  rival-erp: {command: "true"}
"""
CRM = """
tools:
  read: {tenants: [acme, rival], users: [ann, rival-rob]}
  rival-export: {tenants: [rival]}
"""


async def test_an_operator_of_one_tenant_is_confined_to_it(tmp_path, monkeypatch):
    (tmp_path / "gateway.yaml").write_text(CONFIG)
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies" / "crm.yaml").write_text(CRM)
    (tmp_path / "policies" / "rival-erp.yaml").write_text("defaults: {tenants: [rival]}\ntools: {'*': allow}")
    settings, store = load_settings(tmp_path / "gateway.yaml"), MemoryStore()
    callers = [Principal(tenant="acme", user="ann"), Principal(tenant="rival", user="rival-rob")]
    await People(settings, store).save([(caller, 1) for caller in callers])
    for caller in callers:
        refusal = line(
            tenant=caller.tenant, user=caller.user, decision="deny", outcome="policy", tool="crm_x"
        )
        HistoryWriter(settings.data_dir, HistorySettings()).add(refusal)
    own, root, tasks = Operator("acme/olga", "acme"), Operator("rival-root"), asyncio.all_tasks()

    with closing(AuditLog(tmp_path / "audit.jsonl", settings.data_dir, refuse_on_failure=True)) as audit_log:
        gateway = Gateway(LiveConfig(settings, Policies.load(settings)), store, audit_log, None)
        ops = gateway.operations
        await ops.switches.disable(root, reports.SwitchRequest(name="rival-erp"))
        await ops.switches.disable(root, reports.SwitchRequest(name="crm_rival-export"))
        await ops.switches.disable(root, reports.SwitchRequest(name="crm_read"))
        await ops.revocations.revoke(root, Revocation(tenant="rival", user="rival-rob"))

        monkeypatch.setattr("gateway.ops.revocations.MAX_REVOCATIONS_OF_TENANT", 1)
        for _ in range(2):
            await ops.revocations.revoke(own, Revocation(token_id="first"))
        with pytest.raises(OperationError, match="too many revocations"):
            await ops.revocations.revoke(own, Revocation(token_id="second"))
        monkeypatch.undo()

        async def all_seen_by(operator):
            return encode(
                [
                    await ops.status.read(operator, reports.StatusRequest()),
                    await ops.instances.running(operator, reports.InstancesRequest()),
                    await ops.history.search(operator, reports.AuditRequest()),
                    await ops.access.table(operator, reports.AccessRequest()),
                    await ops.access.table(operator, reports.AccessRequest(tool="crm_read")),
                    await ops.access.people(operator, reports.PeopleRequest()),
                    await ops.access.tools(operator, reports.BackendRequest(backend="crm")),
                    await ops.revocations.in_force(operator),
                ]
            )

        assert b"rival-rob" in await all_seen_by(root)
        assert b"ann" in await all_seen_by(own)
        assert b"rival" not in await all_seen_by(own)
        assert (await ops.history.activity(own, reports.ActivityRequest())).total.refused == 1
        assert (await ops.history.search(own, reports.AuditRequest(user="rival-rob"))).lines == []
        (refusal,) = await ops.history.own_refusals("acme", "ann")
        assert refusal.why == "It does not exist, or is not offered to you."

        for beyond in (
            ops.history.search(own, reports.AuditRequest(tenant="rival")),
            ops.instances.stop(own, reports.InstancesRequest(backend="crm", tenant="rival")),
            ops.switches.disable(own, reports.SwitchRequest(name="crm", tenant="rival")),
            ops.switches.enable(own, reports.SwitchRequest(name="crm_read")),
            ops.revocations.lift(own, Revocation(tenant="rival", user="rival-rob")),
        ):
            with pytest.raises(OutOfReach):
                await beyond
        for unknown in (
            ops.access.table(own, reports.AccessRequest(user="rival-rob")),
            ops.access.table(own, reports.AccessRequest(tool="crm_rival-export")),
            ops.access.tools(own, reports.BackendRequest(backend="rival-erp")),
        ):
            with pytest.raises(OperationError):
                await unknown
        with pytest.raises(OperationError) as misspelt:
            await ops.switches.disable(own, reports.SwitchRequest(name="crm_riva-export"))
        assert "rival" not in str(misspelt.value)

        await ops.switches.disable(own, reports.SwitchRequest(name="crm"))
        assert gateway.config.disabled.covers("crm", None, "acme")
        assert not gateway.config.disabled.covers("crm", None, "rival")
        await ops.switches.enable(own, reports.SwitchRequest(name="crm"))
        await ops.revocations.lift(own, Revocation(token_id="first"))

        # What an operator of all tenants has done to their tenant, they can neither undo nor take over.
        switch, ann = reports.SwitchRequest(name="crm", tenant="acme"), Revocation(tenant="acme", user="ann")
        for operator in (own, root):
            await ops.switches.disable(operator, switch)
            await ops.revocations.revoke(operator, ann)
        for overruling in (
            ops.switches.disable(own, switch),
            ops.switches.enable(own, switch),
            ops.revocations.revoke(own, ann),
            ops.revocations.lift(own, ann),
        ):
            with pytest.raises(OutOfReach, match="operator of all tenants"):
                await overruling
        assert gateway.config.disabled.covers("crm", None, "acme")
        assert [each.user for each in await ops.revocations.in_force(own)] == ["ann"]
        assert b"rival" not in await all_seen_by(own)
        await ops.revocations.lift(root, ann)
        await ops.revocations.revoke(own, ann)
        before = time.time()
        await ops.revocations.lift(own, ann)
        assert (
            before <= ops.revocations.revoker.revocations.table.shut_out_until("acme", "ann") <= time.time()
        )
        await gateway.close(0)
    for task in asyncio.all_tasks() - tasks:
        task.cancel()


def test_a_tenants_later_undo_does_not_overrule_a_revocation_that_it_had_not_yet_seen(tmp_path):
    here, there = (Revocations(tmp_path / name, MemoryStore()) for name in ("here", "there"))
    there.record(Revocation(tenant="acme", user="ann"))
    for lifted in (False, True):
        here.record(
            Revocation(tenant="acme", user="ann", since=f"2026-01-01T00:00:00Z{BY_TENANT}", lifted=lifted)
        )
    assert not here.table.covers_user("acme", "ann")
    (tmp_path / "there/revocations.json").replace(tmp_path / "here/revocations.json")
    here.read_file()
    assert here.table.covers_user("acme", "ann")
