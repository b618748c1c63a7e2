"""`confirm`, `approve` and `checks` in policy files, and in the commands that read them."""

import pytest

from gateway.config.reader import ConfigError
from gateway.config.settings import load_settings
from tests.policy.helpers import ANN, having, load, run, write

CHECKS = {
    "checks": {
        "opa": {"type": "opa", "url": "http://opa.invalid:8181/v1/data/mcp/allow"},
        "dlp": {"type": "webhook", "url": "https://dlp.invalid/scan", "secret": "a secret"},
    }
}


def test_they_accumulate_until_without_drops_them(tmp_path):
    policy = """
        defaults: {confirm: browser, approve: {groups: [managers]}, checks: [opa]}
        tools:
          plain: allow
          "pay*": {approve: {groups: [finance], within: 1h}}
          pay_out: {confirm: true, approve: {groups: [security]}, checks: [dlp]}
          free: {without: [confirm, approve, checks]}
    """
    policies = load(tmp_path, policy, config=CHECKS)
    plain, pay_out, free = (
        policies.decide("b", "tools", name, ANN).grant for name in ("plain", "pay_out", "free")
    )
    assert plain.checks == ("opa",)
    assert [set(each.groups) for each in plain.approvers] == [{"managers"}]
    assert pay_out.confirm == "browser"
    assert pay_out.checks == ("opa", "dlp")
    assert [set(each.groups) for each in pay_out.approvers] == [{"managers"}, {"finance"}, {"security"}]
    assert not (free.confirm or free.approvers or free.checks)


@pytest.mark.parametrize(
    ("strict", "lax"),
    [
        ("confirm: browser", "confirm: true"),
        ("approve: {groups: [a]}", "approve: {groups: [a, b]}"),
        ("checks: [opa, dlp]", "checks: [opa]"),
    ],
)
def test_a_token_that_does_not_answer_an_unless_sheds_none_of_them(tmp_path, strict, lax):
    policy = f"tools: {{t: [{{unless: {{claims: {{role: [boss]}}}}, {strict}}}, {{{lax}}}]}}"
    assert not load(tmp_path, policy, config=CHECKS).decide("b", "tools", "t", ANN).allowed


@pytest.mark.parametrize(
    ("grant", "message"),
    [
        ("{checks: [opaa]}", "has no 'opaa'; did you mean 'opa'"),
        ("{confirm: browsr}", "did you mean 'browser'"),
        ("{approve: true}", "expected keys and values"),
        ("{approve: {groups: []}}", "nobody could approve"),
        ("{approve: {groups: [a], within: 30d}}", "7d at most"),
    ],
)
def test_mistakes_in_a_grant_are_load_errors(tmp_path, grant, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, f"tools: {{t: {grant}}}", config=CHECKS)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"checks": {"c": {"url": "http://a"}}}, "needs `type`"),
        ({"checks": {"c": {"type": "webhook", "url": "http://a"}}}, "`secret` is missing"),
        ({"checks": {"c": {"type": "opa", "url": "http://a", "stages": ["result"]}}}, "unknown key"),
        ({"approvals": {"notify": "hooks.example/T0/hunter2"}}, "must be a URL"),
    ],
)
def test_mistakes_in_the_config_are_load_errors(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load_settings(write(tmp_path, config=config))
    assert "hunter2" not in str(raised.value)


def test_policy_tests_stub_checks_and_no_command_contacts_one(tmp_path, service):
    policy = """
        tools:
          send: {checks: [opa, dlp], arguments: {to: {pattern: '^[a-z]+$'}}}
          wipe: {approve: {groups: [managers]}, confirm: browser}
        tests:
          - {tool: send, arguments: {to: ann}, expect: allow}
          - {tool: send, arguments: {to: ann}, checks: {opa: deny}, expect: deny}
          - {tool: send, arguments: {to: ann}, checks: {opa: allow, dlp: confirm}, expect: confirm}
          - {tool: send, arguments: {to: ann}, checks: {dlp: {redact: [ann]}}, expect: deny}
          - tool: send
            arguments: {to: ann, text: pin 1234, pin: 1234}
            checks: {dlp: {redact: ["1234"]}}
            expect: allow
            sends: {to: ann, text: "pin [redacted]", pin: "[redacted]"}
          - {tool: wipe, expect: approve}
    """
    checks = {name: entry | {"url": service.url} for name, entry in CHECKS["checks"].items()}
    config = write(tmp_path, policy, config={"checks": checks})
    checked = run("check", config)
    assert checked.exit_code == 0, checked.output
    assert "only `mcp-gateway approvals` can approve" in checked.output
    assert "`confirm: browser` refuses every call" in checked.output

    def explained(tool):
        return run("explain", config, "--offline", "--tool", tool, "--arguments", '{"to": "ann"}').output

    assert "Not checked: what the outside checks would say: opa, dlp." in explained("b_send")
    assert "Allowed once someone else approves" in explained("b_wipe")
    assert service.posted == []


def test_a_claim_that_is_a_credential_is_not_shown_when_a_rule_sets_it(tmp_path):
    policy = 'tools: {t: {arguments: {auth: {set: "{claims.api_key}"}, mail: {set: "{claims.email}"}}}}'
    who = having(api_key="k-123456", email="ann@acme.example")
    decision = load(tmp_path, policy).decide("b", "tools", "t", who)
    sent = decision.checked_arguments({}, who)
    assert sent["auth"] == "k-123456"
    assert decision.as_shown(sent) == {"auth": "[redacted]", "mail": "ann@acme.example"}
    assert decision.secrets_set(who) == {"k-123456"}
    assert decision.secrets_set(having(api_key="k1" * 200, email="ann@acme.example")) == {"k1" * 200}


@pytest.mark.parametrize("claim", ["db_secret", "db_credentials"])
def test_a_password_inside_a_secret_claim_is_a_secret_by_itself(tmp_path, claim):
    policy = f'tools: {{t: {{arguments: {{db: {{set: "{{claims.{claim}}}"}}}}}}}}'
    who = having(**{claim: "postgres://app:hunter2-xyzzy@db/crm"})
    assert "hunter2-xyzzy" in load(tmp_path, policy).decide("b", "tools", "t", who).secrets_set(who)
