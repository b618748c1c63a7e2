import json
import subprocess
import sys

import jsonschema_rs
import pytest
import yaml

from gateway.config.reader import ConfigError, keys_of
from gateway.config.settings import LimitOverrides, Limits, load_settings
from gateway.config.units import Rate
from tests.policy.helpers import ROOT, caller

START = "url: https://mcp.example.com/mcp\nissuers: [{issuer: local}]\n"
FULL = """
origins: [https://App.example.com:443/]
audit: logs/audit.jsonl
limits: {request_size: 1 MB, user_concurrency: 8}
tenants:
  globex: {limits: {tenant_rate: 600/min}}
backends:
  memory:
    command: npx
    args: [-y, "@modelcontextprotocol/server-memory", 8080]
    env: {MEMORY_FILE_PATH: "{data}/memory.jsonl", DEBUG: true}
    sandbox: off
  crm: {type: http, url: "https://{tenant}.crm.example/mcp", prefix: ""}
  old: {command: old, disabled: true}
"""


def load(folder, text):
    (folder / "gateway.yaml").write_text(text)
    return load_settings(folder / "gateway.yaml")


def test_a_whole_config(tmp_path):
    settings = load(tmp_path, START + FULL)
    assert settings.origins == {"https://app.example.com"}
    assert settings.policies == tmp_path / "policies"
    assert settings.audit == tmp_path / "logs/audit.jsonl"
    limits = settings.tenants["globex"].limits.applied_to(settings.limits)
    assert limits.request_size == 10**6
    assert limits.tenant_rate == Rate(600, 60)
    assert limits.timeout == 120
    memory, crm = settings.backends.values()
    assert memory.args[2].render() == "8080"
    assert memory.env["DEBUG"].render() == "true"
    assert memory.sandbox == "off"
    assert crm.url_for(caller()) == "https://acme.crm.example/mcp"
    with pytest.raises(ValueError, match="host name"):
        crm.url_for(caller(tenant="a.b"))
    assert load(tmp_path, "# moved down\n" + START + FULL) == settings


def test_a_tenant_can_override_every_limit():
    assert keys_of(LimitOverrides).keys() == keys_of(Limits).keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "`url` is missing"),
        ("url: http://mcp.example.com\nissuers: []", ":1: url: 'http://mcp.example.com' must be https"),
        ("url: https://mcp.example.com\nissuers: []", ":2: issuers: name at least one"),
        (START + "admin: 0.0.0.0:8080", ":3: admin: needs a port of its own"),
        (START + "origins: ['*']", ":3: origins: '*' is not an origin"),
        (START + "secret: short", ":3: secret: needs 32"),
        (START + "limits:\n  timeout: 30", ":4: limits.timeout: '30' is not a duration"),
        (START + "backends:\n  a: {}", ":4: backends.a: give either"),
        (
            START + "backends:\n  a:\n    command: a\n    headers: {A: b}",
            ":6: backends.a.headers: does not go",
        ),
        (
            START + "backends:\n  a: {command: a, args: ['{user}'], isolation: tenant}",
            "{user} cannot be used",
        ),
        (START + "backends:\n  a: {url: 'https://a.test', headers: {Mcp-Name: b}}", "not a header"),
        (START + "backends:\n  a: {url: 'https://a.test', auth: {type: magic}}", "'magic' is not valid"),
    ],
)
def test_errors(tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, text)
    assert message in str(raised.value)


def test_the_editor_schemas_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/schemas", tmp_path], check=True)
    for name in ("gateway.json", "policy.json"):
        assert (tmp_path / name).read_text() == (ROOT / "schemas" / name).read_text(), "run scripts/schemas"


def test_the_editor_schemas_accept_good_files_and_catch_slips():
    config, policy = (
        jsonschema_rs.validator_for(json.loads((ROOT / "schemas" / f"{name}.json").read_text()))
        for name in ("gateway", "policy")
    )
    config.validate(yaml.safe_load(START + FULL))
    for path in (ROOT / "policies").glob("*.yaml"):
        policy.validate(yaml.safe_load(path.read_text()))
    assert not config.is_valid(yaml.safe_load(START + "limits: {timeot: 1s}"))
    for text in ("tools: {a: alow}", "tools: {a: {confirm: maybe}}", "arguments: {a: {undr: /a}}"):
        assert not policy.is_valid(yaml.safe_load(text))


@pytest.mark.parametrize("name", ["gateway.json", "policy.json"])
def test_an_editor_can_describe_every_key(name):
    schema = json.loads((ROOT / "schemas" / name).read_text())
    for section in (schema, *schema["definitions"].values()):
        assert [key for key, value in section["properties"].items() if "description" not in value] == []
