"""Which of a backend's settings are secrets, and how long the gateway remembers them."""

import base64
import gc
import json
import logging
import random
import shlex
import textwrap

import pytest
import yaml
from click.testing import CliRunner

from gateway.backends.secrets import MAX_REMEMBERED_SECRETS, BackendSecrets
from gateway.backends.transports.error_log import ErrorLog
from gateway.base.principal import Principal
from gateway.cli import main
from gateway.config import template
from gateway.config.backends import BackendSettings
from gateway.config.reader import ConfigError, read_text
from gateway.output.redaction.redactor import MARK
from gateway.protocol.schemas import compile_schema
from tests.policy.helpers import write

ALICE = Principal(tenant="acme", user="alice")
SECRET = "Zq81hT4xw0LmN7vB2cY5kD9s"
HEADER = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC"
BODY = HEADER + base64.b64encode(random.Random(1).randbytes(420)).decode()
BEGIN, END = "-----BEGIN PRIVATE KEY-----", "-----END PRIVATE KEY-----"
PEM = "\n".join([BEGIN, *textwrap.wrap(BODY, 64), END])


@pytest.fixture
def settings_of(tmp_path):
    def read(**entry):
        entry = entry if "url" in entry else {"command": "server"} | entry
        return read_text(json.dumps(entry), tmp_path / "gateway.yaml", BackendSettings)

    return read


@pytest.fixture
def secrets_with(settings_of):
    return lambda **entry: BackendSecrets(settings_of(**entry))


@pytest.fixture
def redactor_with(secrets_with):
    return lambda **entry: secrets_with(**entry).redactor(ALICE, {})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("JIRA_PROJECT_KEY", "PROJ2024"),
        ("AWS_CREDENTIAL_PROFILE", "production"),
        ("SECRETS_BACKEND", "kubernetes"),
        ("CONFLUENCE_SPACE_KEY", "ENGINEERING"),
        ("PARTITION_KEY", "customer_account_id"),
        ("S3_KEY", "reports/2026/summary.csv"),
        ("TOKEN_STORAGE", "filesystem"),
        ("TOKENS_PER_MINUTE", "90000"),
        ("PASSWORD_POLICY", "restrictive"),
        ("SECRET_MANAGER_LOCATION", "europe-west1"),
        ("AZURE_CREDENTIAL", "DefaultAzureCredential"),
        ("AUTH", "oauth2-proxy"),
        ("AWS_SECRET_ID", "prod/billing/db"),
        ("STRIPE_PUBLISHABLE_KEY", "pk_" + SECRET),
        ("SSH_PRIVATE_KEY", "~/.ssh/id_ed25519"),
        ("DB_PASSWORD", "/run/secrets/database"),
        ("GOOGLE_CLIENT_SECRET", "/vault/client.json"),
        ("JIRA_PROJECT_KEY", "B2BSALES"),
        ("SONAR_PROJECT_KEY", "com.acme:billing"),
        ("CACHE_KEY", "v2:users:list#2024Q1"),
        ("S3_KEY", "reports/2024Q1/sum.csv"),
        ("S3_KEY", "in/550e8400-e29b-41d4-a716-446655440000.parquet"),
        ("AUTH_SERVER", "https://login.acme.example"),
        ("AUTH_SERVER", "login.acme.example:8443"),
        ("AUTH_AUTHORITY", "https://login.acme.example/550e8400-e29b-41d4-a716-446655440000/v2.0"),
        ("AZURE_KEY_VAULT", "https://acme.vault.azure.net"),
        ("AUTH_LOGIN", "ann@acme.example"),
        ("EMAIL_SIGNATURE", "Best regards, Ann!"),
        ("SECRETS_BACKEND", "aws-secrets-manager"),
        ("TOKEN_STORE", "redis://cache:6379/0"),
        ("TOKEN_REFRESH_STRATEGY", "exponential-backoff"),
        ("PASSWORD_HISTORY", "5"),
        ("AWS_CREDENTIAL_PROFILE", "acme-data-platform"),
        ("SECRETS_NAMESPACE", "acme-data-platform"),
        ("SECRET_MANAGER_PROJECT", "brave-sonar-123456"),
        ("SECRET_BACKEND", "aws-secrets-manager"),
        ("SECRET_NAMESPACE", "billing-production"),
        ("API_KEY_BACKEND", "elasticsearch"),
        ("API_KEY_SERVER", "keys.acme.example:8443"),
        ("API_TOKEN_EMAIL", "ann@acme.example"),
        ("PASSWORD_STORE", "gnome-libsecret"),
        ("PASSWORD_PROFILE", "default"),
        ("PASSWORD_POLICY", "twelve-letters-or-more"),
        ("TOKEN_TABLE", "oauth_refresh_grants"),
        ("AUTH", "client_secret_basic"),
        ("AUTH", "login.acme.example"),
        ("PRIMARY_KEY", "customer_order_number"),
        ("TABLE_UNIQUE_KEY", "customer_order_number"),
        ("KEY_COLUMN", "customer_order_number"),
        ("AUTH_GROUPS", "engineering,finance,marketing"),
        ("AUTH_PLUGIN", "caching_sha2_password"),
        ("TOKEN_CACHE", "msal_token_cache.bin"),
        ("TOKEN_COUNTER_MODEL", "text-embedding-3-small"),
    ],
)
def test_an_ordinary_value_is_never_touched(redactor_with, name, value):
    option = "--" + name.lower().replace("_", "-")
    redact = redactor_with(env={name: value}, args=[option, value, f"{option}={value}"])
    printed = [f"{name}={value}", f"{option} {value}", {name: value}, json.dumps({name: value})]
    assert redact.json(printed) is printed


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SMTP_PASSWORD", "/hunter2-xyzzy"),
        ("SMTP_PASSWORD", "/hunter2/xyzzy"),
        ("SMTP_PASSWORD", "./hunter2"),
        ("SMTP_PASSWORD", "--hunter2--"),
        ("API_TOKEN", "/k2-xyzzy_plugh"),
        ("API_TOKEN", "-Zq81hT4xw0Lm"),
        ("DB_PASS", "correcthorse"),
        ("DB_PASSWORD_PROD", "correct-horse"),
        ("PASSWORD_FOR_REPORTS", "Summer2024"),
        ("GITHUB_TOKEN_2", "abcdefghij"),
        ("SECRET_KEY_BASE", "changemeplease"),
        ("MAPS_KEY", "x8Kq2Zp0aB"),
        ("JIRA_PROJECT_KEY", SECRET),
        ("API_KEY_BACKEND", "x8Kq2Zp0aB7mN4vC9dL1"),
        ("GITLAB_TOKEN_PROJECT", "x8Kq2Zp0aB7mN4vC9dL1"),
        ("API_TOKEN_STORE", "550e8400-e29b-41d4-a716-446655440000"),
        ("S3_KEY", "wJalrXUtnFEMI/K7MDENG/bPxRfiCY"),
        ("DB_PASSWORD_BACKEND", "Summer2024!"),
        ("DB_PASSWORD_READONLY", "correct-horse-battery"),
        ("DB_PASSWORD_REPORTING", "correcthorse"),
        ("DB_PASSWORD_REPORTING", "P@ssw0rd.com"),
        ("JWT_SECRET_STRING", "purple-monkey-banana"),
        ("CLIENT_SECRET_GOOGLE", "changemeplease"),
        ("API_CREDENTIALS", "purple-monkey-banana"),
        ("COOKIE_KEY", "purple monkey banana"),
        ("BASIC_AUTH", "admin:sunshine"),
        ("BASIC_AUTH", "ann@acme.example:sunshine"),
        ("SLACK_KEY", f"https://hooks.example/services/{SECRET}"),
        ("API_KEY_BACKEND", "correct-horse-battery"),
        ("API_KEY_BACKEND", "changemeplease"),
        ("API_KEY_MAIL_SERVER", "my-secret-api-key"),
        ("PASSWORD_PROFILE", "correct-horse-battery"),
        ("PASSWORD_PROFILE", "correcthorse"),
        ("DB_PASSWORD_STORE", "correct horse battery staple"),
        ("DB_PASS_BACKEND", "CorrectHorseBattery"),
        ("GITLAB_TOKEN_PROJECT", "prod-correct-horse-battery"),
        ("JWT_SECRET_SERVER", "correct.horse.battery"),
        ("API_CREDENTIALS_BACKEND", "correct_horse_battery"),
        ("PASSWORD_EMAIL", "Summer2024!"),
        ("MYSQL_PASSWORD_USER", "correct-horse"),
        ("API_KEY_PROVIDER", "x8Kq2Zp0aB"),
        ("COOKIE_KEY", "purple_monkey_banana"),
        ("COSMOS_PRIMARY_KEY", "wJalrXUtnFEMI/K7MDENG+bPxRfiCY=="),
        ("COSMOS_PRIMARY_KEY", "aB3$xY9!kL2#"),
        ("COSMOS_PRIMARY_KEY", "correct-horse-battery"),
        ("DB_PASS_REPORTS", "correct_horse_battery"),
        ("JWT_KEY", "PurpleMonkeyBanana"),
        ("VAULT_SECRET_ID", "550e8400-e29b-41d4-a716-446655440000"),
    ],
)
def test_a_secret_is_one_whatever_it_looks_like(redactor_with, name, value):
    option = "--" + name.lower().replace("_", "-")
    for entry in ({"env": {name: value}}, {"args": [option, value]}, {"args": [f"{option}={value}"]}):
        if not (value.startswith("--") and entry.get("args") == [option, value]):  # That is another option.
            assert redactor_with(**entry).text(f"it is {value} now") == f"it is {MARK} now"


@pytest.mark.parametrize(
    "printed",
    [
        "could not connect to postgres://app:{}@db/crm",
        "redis://:{}@cache",
        "DB_PASSWORD   = {}",
        "DB_PASSWORD\t{}",
        "'DB_PASSWORD' => '{}'",
        "[DB_PASSWORD] => {}",
        "| `DB_PASSWORD` | {} |",
        "<td>DB_PASSWORD</td><td>{}</td>",
        '<env name="DB_PASSWORD" value="{}"/>',
        "- name: DB_PASSWORD\n  value: {}\n",
        '[{{"name": "DB_PASSWORD", "value": "{}"}}]',
        '[["DB_PASSWORD", "{}"]]',
    ],
)
def test_a_short_password_is_found_beside_its_name_and_in_a_url(redactor_with, printed):
    redact = redactor_with(env={"DB_PASSWORD": "sunshine"})
    assert redact.json([printed.format("sunshine"), "sunshine"]) == [printed.format(MARK), "sunshine"]
    if printed.startswith(("[{", "[[")):
        assert redact.json(json.loads(printed.format("sunshine"))) == json.loads(printed.format(MARK))


def test_the_operator_can_say_either_way(redactor_with):
    redact = redactor_with(
        env={"ROOM": "blue", "PIN": "42", "PAGE_TOKEN": SECRET, "DB": "postgres://app:example-1@db"},
        args=["--seat=window", "--floor", "second", "-e", "WING=north", "lobby"],
        secrets={"PAGE_TOKEN": False, "DB": False}
        | dict.fromkeys(["ROOM", "PIN", "--seat", "--floor", "WING", "args[5]"], True),
    )
    assert redact.text("blue window second north lobby PIN=42") == f"{MARK} " * 5 + f"PIN={MARK}"
    assert redact.json({"PIN": 42}) == {"PIN": MARK}
    assert redact.text(plain := f"42 {SECRET} example-1") is plain
    assert redactor_with(url="https://crm.test/a", secrets={"url": True}).text("https://crm.test/a") == MARK


def test_a_misspelt_name_is_a_load_error(settings_of):
    with pytest.raises(ConfigError, match=r"'ROMM' is not one of.*ROOM"):
        settings_of(env={"ROOM": "blue"}, secrets={"ROMM": True})


def test_a_reload_applies_the_operators_word_at_once(secrets_with, settings_of):
    secrets = secrets_with(env={"PAGE_TOKEN": SECRET})
    for declared, expected in [({}, MARK), ({"PAGE_TOKEN": False}, SECRET), ({"PAGE_TOKEN": True}, MARK)]:
        secrets.reconfigure(settings_of(env={"PAGE_TOKEN": SECRET}, secrets=declared))
        assert secrets.redactor(ALICE, {}).text(SECRET) == expected


def test_check_names_the_secrets_and_does_not_fail_for_it(tmp_path):
    config = write(tmp_path, "backend: b\ntools: {t: allow}\n")
    backend = {
        "command": "server",
        "args": ["--api-key", SECRET, "--region", "north"],
        "env": {"JIRA_PROJECT_KEY": "PROJ2024", "MAPS_KEY": "${file:keys/{user}}", "ROOM": "blue"},
        "secrets": {"ROOM": True},
    }
    config.write_text(json.dumps(yaml.safe_load(config.read_text()) | {"backends": {"b": backend}}))
    checked = CliRunner().invoke(main, ["check", "--strict", "-c", str(config)])
    assert checked.exit_code == 0, checked.output
    assert (
        "backend b: note: redacted from its output as secrets: --api-key, MAPS_KEY, ROOM\n" in checked.output
    )
    assert SECRET not in checked.output and "blue" not in checked.output


def pieces_of_the_key_in(text):
    return [BODY[at : at + 8] for at in range(len(BODY) - 7) if BODY[at : at + 8] in text]


PRINTED_KEYS = {
    "indented": textwrap.indent(PEM, "    "),
    "on one line": PEM.replace("\n", " "),
    "with carriage returns": PEM.replace("\n", "\r\n"),
    "body alone": BODY,
    "narrower": "\n  ".join(textwrap.wrap(BODY, 30)),
    "wider": "\n".join(textwrap.wrap(BODY, 76)),
    "numbered": "\n".join(f"{number}: {line}" for number, line in enumerate(PEM.split("\n"))),
    "one line of it": f"bad line: {PEM.splitlines()[3]}",
    "list of lines": PEM.split("\n"),
    "in JSON": json.dumps({"key": textwrap.indent(PEM, "  ")}).replace("/", "\\/"),
}
GIVEN_KEYS = {
    "as it is": {"SIGNING_KEY": PEM},
    "under any name": {"MATERIAL": PEM},
    "with escaped line breaks": {"PRIVATE_KEY": PEM.replace("\n", "\\n")},
    "in a service account": {
        "GOOGLE_CREDENTIALS": json.dumps({"type": "service_account", "private_key": PEM})
    },
}


@pytest.mark.parametrize("given", GIVEN_KEYS)
def test_no_part_of_a_key_is_left_however_it_is_printed(redactor_with, given):
    redact = redactor_with(env=GIVEN_KEYS[given])
    for style, printed in PRINTED_KEYS.items():
        assert pieces_of_the_key_in(json.dumps(redact.json([printed]))) == [], style
    public = [BEGIN, "service_account", "MIIBIjANBgkqhkiG9w0BAQEFAAOCAQ8AMIIBCgKCAQEA"]
    assert redact.json(public) is public


def test_a_token_is_found_wherever_a_line_break_falls(redactor_with):
    redact = redactor_with(env={"API_TOKEN": SECRET})
    for at in range(1, len(SECRET)):
        assert redact.json([f"is {SECRET[:at]}\n    {SECRET[at:]} now"]) == [f"is {MARK} now"]


def test_a_secret_in_a_data_uri_is_found(redactor_with):
    [uri] = redactor_with(env={"API_TOKEN": SECRET}).json(
        ["data:text/plain;base64," + base64.b64encode(SECRET.encode()).decode()]
    )
    assert base64.b64decode(uri.partition(",")[2]).decode() == MARK


def test_a_secret_written_line_by_line_does_not_reach_the_log(secrets_with, caplog):
    phrases = "k3y-0f-the-f1rst-line\nand the second line of it"
    log = ErrorLog("b", secrets_with(env={"SIGNING_KEY": PEM, "PASSPHRASE": phrases}).for_child(ALICE))
    with caplog.at_level(logging.INFO):
        for line in f"{PEM}\n{phrases}".split("\n"):
            log.feed(f"DEBUG {line[:9]}".encode())
            log.feed(f"{line[9:]}\n".encode())
    assert caplog.text.count(f"DEBUG {MARK}") == len(PEM.split("\n"))
    assert pieces_of_the_key_in(caplog.text) == []


def test_what_set_has_sent_for_any_user_does_not_reach_a_childs_log(secrets_with, caplog):
    before, after = secrets_with(), secrets_with()
    log = ErrorLog("b", before.for_child(ALICE))
    after.inherit(before)
    with caplog.at_level(logging.INFO):
        for number in range(2 * MAX_REMEMBERED_SECRETS):
            user = Principal(tenant="acme", user=f"user{number}")
            after.remember_set(user, frozenset({key := f"k3y-{number:03}-of-a-user"}))
            if number % 8 == 0:
                after.remember_set(ALICE, frozenset({SECRET}))
                log.feed(f"called with {key} and {SECRET}\n".encode())
    assert caplog.messages == [f"b: 'called with {MARK} and {MARK}'"] * 16


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ODBC", "Driver={x};UID=app;PWD=SECRET"),
        ("ODBC", "Server=db;Uid=app;Pwd=SECRET;"),
        ("ODBC", "Server=db;Password={SECRET};Port=1"),
        ("DSN", "host=db password = SECRET user=app"),
        ("DSN", "app:SECRET@tcp(db:3306)/app"),
        ("DB", "scott/SECRET@db:1521/orcl"),
        ("DB", "jdbc:oracle:thin:scott/SECRET@//db:1521/orcl"),
        ("MAIL", "smtp://ann@example.com:SECRET@mail.test:587"),
        ("OPTIONS", "--user app --password SECRET --verbose"),
        ("OPTIONS", "Authorization: ApiKey SECRET"),
        ("NEO4J_AUTH", "neo4j/SECRET"),
        ("BASIC_AUTH", "admin:SECRET"),
        ("API_KEYS", "x8Kq2Zp0aB, SECRET"),
        *((name, "SECRET") for name in ("SSHPASS", "DBPASS", "PASSCODE", "APPKEY", "DB_CREDS", "pwd")),
    ],
)
def test_a_secret_is_found_in_the_forms_that_drivers_and_tools_take(redactor_with, name, value):
    redact = redactor_with(env={name: value.replace("SECRET", SECRET)})
    assert redact.text(f"{SECRET} was refused by db for app") == f"{MARK} was refused by db for app"


@pytest.mark.parametrize(
    ("form", "password"),
    [("Server=db;Password={};Port=1", "a,b&c d3fgh"), ("mysql://app:{}@db/x", "wh0?knows")],
)
def test_a_password_is_not_cut_short_at_its_punctuation(redactor_with, form, password):
    assert redactor_with(env={"DB": form.format(password)}).text(f"({password})") == f"({MARK})"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GOOGLE_CREDENTIALS", "credentials.json"),
        ("CLIENT_SECRET", "config/client_secret.json"),
        ("PWD", "/nowhere/project"),
        ("OPTIONS", "--token --verbose --max-tokens 100000000 --token-file token.txt"),
        ("PACKAGE", "scope/package@1.2.3"),
    ],
)
def test_a_files_name_or_a_plain_option_is_no_secret(redactor_with, name, value):
    assert redactor_with(env={name: value}).given == frozenset()


def ways_to_give(login):
    yield from (["-u", login], ["--user", login], [f"--user={login}"], ["-su", login])
    yield from ([f"-u{login}"], ["-c", f"curl -u{shlex.quote(login)} -v"])
    for rest in ("", " -v", "; exit", "|jq", "&&jq", ">out"):
        yield ["-c", f"curl -u {shlex.quote(login)}{rest}"]
    yield ["-c", f"echo $(curl -fsSu {shlex.quote(login)})"]
    user, _, password = login.partition(":")
    yield ["-c", f"curl --user {shlex.quote(user)}:{shlex.quote(password)}"]


@pytest.mark.parametrize("user", ["admin", "ann@example.com/token", "CORP\\ann", "system", ""])
@pytest.mark.parametrize("password", [SECRET, "Summer2024", "hunter2", "it's a; secret", "8675309123"])
def test_a_password_in_a_user_option_is_a_secret(redactor_with, user, password):
    basic = base64.b64encode(f"{user}:{password}".encode()).decode()
    for args in ways_to_give(f"{user}:{password}"):
        assert redactor_with(args=args).text(f"bad {password}, {basic}") == f"bad {MARK}, {MARK}", args


@pytest.mark.parametrize("password", ["x8&Kq2Zp0aB", "12;Kq2Zp0aB", "12/Kq2Zp0aB", "(x8Kq2Zp0aB)"])
def test_punctuation_is_part_of_a_password_where_no_shell_reads_it(redactor_with, password):
    for entry in ({"env": {"OPTIONS": f"-u admin:{password} -v"}}, {"args": ["-u", f"admin:{password}"]}):
        assert redactor_with(**entry).text(f"bad {password}") == f"bad {MARK}", entry


def test_a_password_in_a_command_may_hold_an_escaped_quote(redactor_with):
    redact = redactor_with(args=["-c", r'curl -u "admin:x8Kq\"2Zp0aB" -v'])
    assert redact.text('bad x8Kq"2Zp0aB') == f"bad {MARK}"


@pytest.mark.parametrize("args", [["-upstream=db:primary01"], ["-user", "reporting01"], ["-uuid=x8Kq2Zp0aB"]])
def test_another_option_that_begins_with_u_holds_no_login(redactor_with, args):
    assert redactor_with(args=args).given == frozenset()
    assert redactor_with(args=["-c", " ".join(["server", *args])]).given == frozenset()


@pytest.mark.parametrize("password", ["", "X"])
def test_a_key_in_place_of_the_users_name_is_a_secret(redactor_with, password):
    for args in ways_to_give(f"x8Kq2Zp0aB77:{password}"):
        assert redactor_with(args=args).text("bad x8Kq2Zp0aB77 X") == f"bad {MARK} X", args


def test_a_short_word_in_a_user_option_is_a_secret_beside_the_user(redactor_with):
    redact = redactor_with(args=["-u", "admin:changeme"])
    assert redact.text("admin:changeme, so changeme") == f"admin:{MARK}, so changeme"


@pytest.mark.parametrize(
    "value",
    [
        "node:node",
        "nobody:nogroup",
        "1000660000:1000660001",
        "$UID:$GID",
        "$(id -u):$(id -g)",
        "+%H:%M",
        "localhost:8080",
        "kafka1:9092,kafka2:9092",
        "db:5432/app?sslmode=disable",
        "http://db.test/a1b2c3d4e5",
        "jdbc:h2:mem:testdb",
        "file:data.db?mode=ro",
        "git@git.test:team/tools.git",
        "backup:/var/lib/app",
        "system:serviceaccount:default:mcp",
        "arn:aws:iam::123456789012:user/ann",
        "C:\\mcp\\server.py",
    ],
)
def test_a_group_an_address_or_a_path_in_a_user_option_is_no_secret(redactor_with, value):
    for args in ways_to_give(value):
        assert redactor_with(args=args).given == frozenset(), args


def test_what_a_child_holds_outlasts_any_number_of_rotations(secrets_with, tmp_path, monkeypatch):
    monkeypatch.setattr(template, "SECRET_FILE_SECONDS", 0)
    secrets = secrets_with(env={"API_TOKEN": "${file:{user}}"})

    def rotate(number):
        (tmp_path / "alice").write_text(f"{SECRET}-{number:03}")
        return secrets.redactor(ALICE, {})

    rotate(0)
    child = secrets.for_child(ALICE)
    for number in range(1, 200):
        redact = rotate(number)
    assert (
        redact.text(f"{SECRET}-000 {SECRET}-198") == child(f"{SECRET}-000 {SECRET}-199") == f"{MARK} {MARK}"
    )
    assert len(redact.given) == MAX_REMEMBERED_SECRETS + 2
    del child
    gc.collect()
    for number in range(200, 201 + MAX_REMEMBERED_SECRETS):
        redact = rotate(number)
    assert f"{SECRET}-000" not in redact.given


def test_a_token_is_redacted_though_a_file_has_gone(secrets_with):
    secrets = secrets_with(url="https://crm.test/mcp", headers={"X-Api-Key": "${file:{user}}"})
    assert secrets.redactor(ALICE, {"Authorization": f"Bearer {SECRET}"}).text(SECRET) == MARK


@pytest.mark.parametrize(
    "rule",
    [
        {"enum": ["public", SECRET]},
        {"anyOf": [{"const": "public"}, {"const": SECRET}]},
        {"oneOf": [{"const": "public"}, {"const": SECRET}]},
        {"type": "string", "pattern": f"^(public|{SECRET})$", "default": SECRET},
        {"not": {"const": f"old {SECRET}"}},
    ],
)
async def test_a_rule_that_holds_a_secret_is_not_enforced_with_a_mark_in_it(secrets_with, rule):
    schema = {"type": "object", "properties": {"enum": rule, "size": {"enum": ["small"]}}}
    page = {"tools": [{"name": "t", "inputSchema": schema, "outputSchema": schema}], "nextCursor": SECRET}
    listed = await secrets_with(env={"API_TOKEN": SECRET}).redact_list(ALICE, {}, page)
    assert listed["nextCursor"] == SECRET
    [tool] = listed["tools"]
    assert SECRET not in json.dumps(tool) and MARK not in json.dumps(tool)
    for key in ("inputSchema", "outputSchema"):
        check = compile_schema(tool[key]).surely_accepts
        assert check({"enum": "public"}) and check({"enum": SECRET}) and not check({"size": "large"})


async def test_ordinary_settings_survive_a_round_trip_and_an_enum(backend, start):
    env = {"JIRA_PROJECT_KEY": "PROJ2024", "SECRETS_BACKEND": "kubernetes", "SMTP_PASSWORD": "/hunter2-xyzzy"}
    choices = {"enum": ["PROJ2024", "kubernetes"]}
    tool = {"name": "pick", "inputSchema": {"type": "object", "properties": {"a": choices}}}
    client = await (await start({"b": await backend(env=env, tools=[tool])})).client()
    assert (await client.call("pick", {"a": "PROJ2024"})).value == {"a": "PROJ2024"}
    assert (await client.call("whoami")).value["env"].items() >= (env | {"SMTP_PASSWORD": MARK}).items()
