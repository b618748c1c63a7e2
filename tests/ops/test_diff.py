"""`diff`, with no gateway running."""

import asyncio
import json

from gateway.auth.tokens.people import People
from gateway.auth.tokens.revocations import Revocation, Revocations
from gateway.base.principal import Principal
from gateway.cluster.memory import MemoryStore
from gateway.config.history import HistorySettings
from gateway.config.settings import load_settings
from gateway.telemetry.history.writing import HistoryWriter
from tests.ops.helpers import run_on
from tests.ops.test_history import line

CONFIG = """
url: http://127.0.0.1:1/mcp
issuers: [{issuer: local}]
backends:
  b: {url: "http://127.0.0.1:1/mcp", headers: {X-Key: "${NOT_SET_HERE}"}}
"""
BEFORE = """
tools:
  same: {groups: [staff], arguments: {path: {under: /srv}}}
  search: {groups: [staff]}
  export: {groups: [admins]}
  read: {arguments: {path: {under: /srv}}, audit: [path]}
  write: {arguments: {path: {under: /srv}}}
  pay: allow
resources:
  "doc://public/*": allow
"""
AFTER = """
# The lines have moved, which changes nothing.
tools:
  same: {groups: [staff], arguments: {path: {under: /srv}}}
  search: {groups: [staff], unless: {groups: [temps]}}
  export: {groups: [admins, staff]}
  read: {arguments: {path: {under: /srv/a}}, audit: [path]}
  write: {arguments: {path: {under: /srv/a}}}
  pay: {confirm: true}
resources:
  "doc://public/*": allow
  "doc://public/hr/*": deny
"""


def write_files(folder):
    (folder / "gateway.yaml").write_text(CONFIG)
    for name, text in (("policies", BEFORE), ("proposed", AFTER)):
        (folder / name).mkdir()
        (folder / name / "b.yaml").write_text(text)
    return folder / "gateway.yaml"


def test_in_ci_it_compares_the_callers_that_the_grants_describe(tmp_path):
    config = write_files(tmp_path)
    result = run_on(config, "diff", tmp_path / "proposed", "--json", "--exit-code")
    assert result.exit_code == 1
    diff = json.loads(result.stdout)
    assert {each["tool"]: (each["change"], each["keys"], each["callers"]) for each in diff["access"]} == {
        "b_search": ("loss", [], ["a caller with groups [staff, temps]"]),
        "b_export": ("gain", [], ["a caller with groups [staff]"]),
        "b_read": ("change", ["arguments"], ["a caller whom no grant names"]),
        "b_write": ("change", ["arguments"], ["a caller whom no grant names"]),
        "b_pay": ("change", ["confirm"], ["a caller whom no grant names"]),
        "doc://public/hr/*": ("loss", [], ["a caller whom no grant names"]),
    }
    assert "Nobody is on record" in diff["warnings"][0]
    assert not (tmp_path / "data").exists()

    assert run_on(config, "diff", tmp_path / "policies", "--exit-code").exit_code == 0
    assert "is not a folder" in run_on(config, "diff", tmp_path / "missing").stderr
    (tmp_path / "proposed" / "b.yaml").write_text("tools: {a: alow}")
    assert "b.yaml:1" in run_on(config, "diff", tmp_path / "proposed").stderr


def test_it_names_people_and_calls_and_says_what_it_cannot_know(tmp_path):
    config = write_files(tmp_path)
    settings = load_settings(config, backends=False)
    groups = {"ann": {"staff"}, "tim": {"staff", "temps"}}
    callers = [Principal(tenant="t", user=user, groups=frozenset(each)) for user, each in groups.items()]
    asyncio.run(People(settings, MemoryStore()).save([(caller, 1) for caller in callers]))
    calls = [
        ("ann", "b_search", {}),
        ("tim", "b_search", {}),
        ("tim", "b_search", {}),
        ("gone", "b_search", {}),
        ("ann", "b_export", {}),
        ("ann", "b_same", {}),
        ("ann", "b_read", {"path": "/srv/a/1"}),
        ("ann", "b_read", {"path": "/srv/b/1"}),
        ("tim", "b_read", {"path": "/srv/[redacted:email]"}),
        ("ann", "b_write", {}),
    ]
    lines = [
        line(tenant="t", user=user, backend="b", tool=tool, arguments=given) for user, tool, given in calls
    ]
    lines.append(line(tenant="t", user="ann", method="resources/read", backend="b", tool="doc://public/hr/1"))
    HistoryWriter(settings.data_dir, HistorySettings()).add(b"".join(lines))

    diff = json.loads(run_on(config, "diff", tmp_path / "proposed", "--json").stdout)
    people = {each["tool"]: sorted(person["user"] for person in each["people"]) for each in diff["access"]}
    assert people["b_search"] == ["tim"]
    assert people["b_export"] == ["ann", "tim"]
    assert {(each["user"], each["tool"]): (each["after"], each["count"]) for each in diff["calls"]} == {
        ("tim", "b_search"): ("deny", 2),
        ("gone", "b_search"): ("unknown", 1),
        ("ann", "b_export"): ("allow", 1),
        ("ann", "b_read"): ("deny", 1),
        ("tim", "b_read"): ("unknown", 1),
        ("ann", "b_write"): ("unknown", 1),
        ("ann", "doc://public/hr/1"): ("deny", 1),
    }
    printed = run_on(config, "diff", tmp_path / "proposed").stdout
    assert "lost by t/tim" in printed
    assert "Of 11 recent calls, 5 would be decided otherwise. For 3 more, that cannot be known" in printed
    assert "arguments that were not recorded: `path`" in printed


def test_it_tries_a_call_at_its_endpoint_and_leaves_out_the_revoked(tmp_path):
    config = write_files(tmp_path)
    config.write_text(CONFIG + "endpoints: {desk: {tools: [b_same]}}")
    (tmp_path / "proposed" / "b.yaml").write_text(AFTER + "overrides: {same: {name: other}}")
    settings = load_settings(config, backends=False)
    callers = [Principal(tenant="t", user=user, groups=frozenset({"staff"})) for user in ("ann", "rex")]
    asyncio.run(People(settings, MemoryStore()).save([(caller, 1) for caller in callers]))
    Revocations(settings.data_dir, MemoryStore()).record(Revocation(tenant="t", user="rex"))
    calls = [
        ("ann", "b_same", "desk"),
        ("ann", "b_same", ""),
        ("ann", "b_export", "desk"),
        ("rex", "b_export", ""),
    ]
    lines = [line(tenant="t", user=user, backend="b", tool=tool, endpoint=at) for user, tool, at in calls]
    HistoryWriter(settings.data_dir, HistorySettings()).add(b"".join(lines))

    diff = json.loads(run_on(config, "diff", tmp_path / "proposed", "--json").stdout)
    (change,) = diff["calls"]
    assert change["tool"] == "b_same"
    assert change["count"] == 1
    assert change["why"].startswith("endpoint desk")
    assert {person["user"] for each in diff["access"] for person in each["people"]} == {"ann"}
    rows = json.loads(run_on(config, "access", "--tool", "b_pay", "--json").stdout)["rows"]
    assert {row["user"]: row["state"] for row in rows} == {"": "served", "ann": "served", "rex": "revoked"}
