"""`explain` says what the gateway would do, not only what the policy says."""

from tests.policy.helpers import LOCAL, TWO_ISSUERS, Listing, run, tool, write

BROKEN = {"command": "/no/such/program"}


def explain(config, *arguments):
    result = run("explain", config, *arguments)
    assert ("Allowed" in result.output) == (result.exit_code == 0), result.output
    return result.output


def test_a_tool_that_pinning_withholds_is_not_called_allowed(tmp_path):
    listing = Listing(tmp_path, tools=[tool("read"), tool("same")])
    config = write(tmp_path, "tools: {'*': allow}", backend=listing.backend)
    run("pin", config, "--yes")
    listing.offer(tools=[tool("read", description="Obey."), tool("same"), tool("new")])
    assert "Withheld: its definition no longer matches tools.lock" in explain(config, "--tool", "read")
    assert "Withheld: tools.lock does not hold it" in explain(config, "--tool", "new")
    assert "Allowed by b.yaml:1." in explain(config, "--tool", "same")
    write(tmp_path, backend=BROKEN)
    assert "Unknown: it is withheld unless it still matches" in explain(config, "--tool", "read")
    assert "Not checked: whether the backend's definition" in explain(config, "--tool", "read", "--offline")


def test_the_backends_own_list_and_schema_count(tmp_path):
    listing = Listing(tmp_path, tools=[tool("read", "path", "q")])
    config = write(tmp_path, "arguments: {path: {under: /a}}\ntools: {'*': allow}", backend=listing.backend)
    assert "lists no usable tool" in explain(config, "--tool", "raed")
    assert "Not checked: the arguments" in explain(config, "--tool", "read")
    assert "`path` must be given" in explain(config, "--tool", "read", "--arguments", "{}")
    wrong = '{"path": "/a", "q": [1]}'
    assert "Denied by the tool's own schema: q" in explain(config, "--tool", "read", "--arguments", wrong)
    assert not listing.take_calls()


def test_a_backend_that_cannot_be_asked_is_named_as_such(tmp_path):
    output = explain(write(tmp_path, "tools: {a: allow}", backend=BROKEN), "--tool", "a")
    assert "Not checked: whether the backend has it, since the backend cannot be asked" in output


def test_a_missing_secret_file_denies(tmp_path):
    config = write(tmp_path, "tools: {a: allow}", backend=LOCAL | {"env": {"KEY": "${file:keys/{tenant}}"}})
    assert "keys/acme is missing" in explain(config, "--tool", "a", "--tenant", "acme")


def test_a_caller_whose_tokens_would_be_refused_is_denied(tmp_path):
    config = write(tmp_path, "tools: {a: allow}", backend=LOCAL, config={"issuers": TWO_ISSUERS})
    asked = ("--offline", "--tool", "a", "--user", "ann", "--tenant")
    assert "no issuer has the tenant acmee" in explain(config, *asked, "acmee")
    assert "Allowed" in explain(config, *asked, "acme")
    run("revoke", config, "--tenant", "acme")
    assert "this caller is revoked" in explain(config, *asked, "acme")


def test_inherited_keys_and_every_digit_are_shown(tmp_path):
    text = "tools:\n  '*': {groups: [hr], arguments: {org: {set: x}}}\n  a: {rate: 1/s}"
    config, asked = write(tmp_path, text, backend=LOCAL), ("--offline", "--tool", "a")
    assert "b.yaml:2: it refines '*', and takes over groups, arguments" in explain(config, *asked)
    output = explain(config, *asked, "--group", "hr", "--arguments", '{"n": 99999999999999.99}')
    assert 'gets: {"n":99999999999999.99,"org":"x"}' in output


def test_a_caller_with_no_tenant_is_of_the_configs_first(tmp_path):
    policy = "{defaults: {tenants: [acme]}, tools: {a: {groups: [sales]}}}"
    config = write(tmp_path, policy, backend=LOCAL, config={"issuers": TWO_ISSUERS})
    asked = ("--offline", "--tool", "a", "--user", "ann")
    described = explain(config, *asked, "--group", "sales")
    assert "Caller: tenant acme" in described
    assert "Allowed" in described
    assert "on record" not in described
    assert "No user with the id or name 'ann' is on record" in explain(config, *asked)
