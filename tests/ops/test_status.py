"""`status` does not call a backend well that nobody could use."""

import sys

from gateway.ops.api.operations import STATUS
from gateway.ops.reports import StatusRequest
from tests.ops.helpers import ask, report, run
from tests.sandbox.hosting import PROBE, put
from tests.support.waiting import eventually


async def test_a_backend_with_no_child_is_failing_once_its_script_is_broken_or_gone(start, tmp_path):
    scripts = {name: put(tmp_path / name / "server.py", PROBE.read_text()) for name in ("plain", "personal")}
    backends = {name: {"command": sys.executable, "args": [str(script)]} for name, script in scripts.items()}
    backends["personal"]["env"] = {"WHO": "{user}"}
    gateway = await start(backends)

    async def states(**wanted):
        found = {each.name: each for each in (await ask(gateway, STATUS, StatusRequest(probe=True))).backends}
        return found if all(found[name].state == state for name, state in wanted.items()) else None

    await eventually(lambda: states(plain="ok", personal="unknown"))
    await run(gateway, "stop", "--backend", "plain")
    assert (await states(plain="ok"))["plain"].instances == 0

    scripts["plain"].write_text("raise SystemExit(3)")
    scripts["personal"].unlink()
    found = await eventually(lambda: states(plain="failing", personal="failing"))
    assert "exited" in found["plain"].last_error
    assert f"its script {scripts['personal']} is missing" in found["personal"].last_error

    scripts["personal"].write_text(PROBE.read_text())
    await eventually(lambda: states(personal="unknown"))


async def test_a_policy_that_fits_no_issuers_tenant_is_unwell(start, backend):
    policy = {"defaults": {"tenants": ["acme-corp"]}, "tools": {"*": "allow"}}
    issuers = [{"issuer": "local", "tenant": "acme"}]
    gateway = await start({"b": await backend()}, {"b": policy}, issuers=issuers)
    status = await report(gateway, "status")
    assert not status["well"]
    (warning,) = status["warnings"]
    assert "The policy of b allows nothing to any tenant that an issuer has" in warning

    await gateway.reloading((gateway.folder / "policies/b.yaml").unlink)
    assert (await report(gateway, "status"))["warnings"] == [
        "No policy allows anything to anyone, so every call is refused."
    ]
