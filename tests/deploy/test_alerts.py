"""Each alert fires on its trouble and is silent without it, by promtool. Samples are a minute apart."""

import re
import subprocess

import yaml

from tests.support.gateway import ROOT

FOLDER = ROOT / "deploy" / "prometheus"
RULES = {
    rule["alert"]: rule for rule in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
}

UP = 'up{job="mcp-gateway"}'
BACKEND_UP = 'mcp_gateway_backend_up{backend="b"}'
KEYS = 'mcp_gateway_key_refreshes_total{outcome="%s"}'
CALLS = 'mcp_gateway_requests_total{backend="b", decision="allow", outcome="%s"}'
ENDS = 'mcp_gateway_instance_ends_total{backend="b", cause="%s"}'
WITHHELD = 'mcp_gateway_tools_withheld_total{backend="b", reason="unpinned"}'
TASK_FAILURES = 'mcp_gateway_task_failures_total{task="reload"}'
OVERHEAD = 'mcp_gateway_overhead_seconds_bucket{method="tools/call", le="%s"}'
RISING, LONG_AGO, JUST_NOW = "0+60x80", "1+0x80", "_x78 1 1 1"

# The alert, its labels, the series on which it fires, and those on which it does not.
CASES = [
    ("GatewayDown", {}, {UP: "0+0x80"}, {UP: "1+0x80", 'up{job="mcp-gateway", instance="2"}': "0+0x80"}),
    ("GatewayReplicaDown", {"job": "mcp-gateway"}, {UP: "1 0+0x79"}, {UP: "0+0x80"}),
    ("GatewayRedisDown", {}, {"mcp_gateway_redis_up": "0+0x80"}, {"mcp_gateway_redis_up": "1+0x79 0"}),
    (
        "GatewayAuditFailing",
        {},
        {"mcp_gateway_audit_failing": "0+0x79 1"},
        {"mcp_gateway_audit_failing": "1+0x79 0"},
    ),
    (
        "GatewayAuditLinesDropped",
        {},
        {"mcp_gateway_audit_dropped_total": "0+0x79 1"},
        {"mcp_gateway_audit_dropped_total": LONG_AGO},
    ),
    (
        "GatewayHistoryFailing",
        {},
        {"mcp_gateway_history_failing": "1+0x80"},
        {"mcp_gateway_history_failing": "0+0x79 1"},
    ),
    (
        "GatewayReloadFailed",
        {},
        {"mcp_gateway_reload_failed": "1+0x80"},
        {"mcp_gateway_reload_failed": "0+0x79 1"},
    ),
    (
        "GatewayKeysStale",
        {"outcome": "failed"},
        {KEYS % "failed": RISING, KEYS % "ok": LONG_AGO},
        {KEYS % "failed": RISING, KEYS % "ok": RISING},
    ),
    ("GatewayBackendDown", {"backend": "b"}, {BACKEND_UP: "1+0x77 0 0 0"}, {BACKEND_UP: "1+0x79 0"}),
    (
        "GatewayBackendErrors",
        {"backend": "b"},
        {CALLS % "backend_error": RISING, CALLS % "ok": "0+10x80"},
        {CALLS % "backend_error": "0+10x80", CALLS % "ok": RISING},
    ),
    (
        "GatewayBackendFailing",
        {"backend": "b"},
        {CALLS % "backend_down": "0+10x80", CALLS % "ok": RISING},
        {CALLS % "timeout": "0+1x80", CALLS % "tool_error": RISING},
    ),
    ("GatewayInstancesFailing", {"backend": "b"}, {ENDS % "failed": "0+1x80"}, {ENDS % "idle": RISING}),
    (
        "GatewayAtCapacity",
        {"backend": "b", "outcome": "instances"},
        {CALLS % "instances": RISING},
        {CALLS % "instances": "0+0x79 5"},
    ),
    (
        "GatewayToolsWithheld",
        {"backend": "b", "reason": "unpinned"},
        {WITHHELD: JUST_NOW},
        {WITHHELD: LONG_AGO},
    ),
    ("GatewayInternalErrors", {}, {CALLS % "internal": JUST_NOW}, {CALLS % "internal": LONG_AGO}),
    ("GatewayTasksFailing", {}, {TASK_FAILURES: "0+0x79 1"}, {TASK_FAILURES: LONG_AGO}),
    (
        "GatewaySlow",
        {},
        {OVERHEAD % "0.1": "0+40x80", OVERHEAD % "1.0": RISING, OVERHEAD % "+Inf": RISING},
        {OVERHEAD % "0.1": RISING, OVERHEAD % "+Inf": RISING},
    ),
]


def filled_in(text, labels):
    return re.sub(r"\{\{ \$labels\.(\w+) \}\}", lambda found: labels[found[1]], text)


def scenario(alert, series, expected):
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [{"eval_time": "80m", "alertname": alert, "exp_alerts": expected}],
    }


def test_every_alert_fires_on_its_trouble_alone(tmp_path):
    assert [case[0] for case in CASES] == list(RULES)
    tests = []
    for alert, labels, trouble, calm in CASES:
        rule = RULES[alert]
        texts = {key: filled_in(text, labels) for key, text in rule["annotations"].items()}
        assert texts.keys() == {"summary", "description"}
        firing = {"exp_labels": labels | rule["labels"], "exp_annotations": texts}
        tests += (scenario(alert, trouble, [firing]), scenario(alert, calm, []))
    (tmp_path / "tests.yml").write_text(
        yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests})
    )
    subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yml"], check=True)
    subprocess.run(["promtool", "check", "config", FOLDER / "prometheus.yml"], check=True)


def test_the_manual_says_what_to_do_about_each():
    manual = (ROOT / "docs" / "operations.md").read_text()
    assert [alert for alert in RULES if f"`{alert}`" not in manual] == []
