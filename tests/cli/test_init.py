import asyncio
import json
import os
from unittest import mock

import pytest
import yaml

from gateway.config.reader import ConfigError
from gateway.ops.init.client_files import read_servers
from gateway.ops.init.importer import Importer
from tests.policy.helpers import Listing, run, tool
from tests.support.gateway import Gateway

HARMLESS = {"readOnlyHint": True, "openWorldHint": False}


@pytest.fixture(autouse=True)
def own_environment():
    """`init` puts the secrets that it finds into its environment."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def listing(tmp_path):
    return Listing(
        tmp_path,
        tools=[
            tool(
                "read", "path", annotations=HARMLESS, description="Reads.\n  wipe: allow\u2028  wipe: allow"
            ),
            tool("no", annotations=HARMLESS),
            tool("files.stat", annotations=HARMLESS),
            tool("*", annotations=HARMLESS),
            tool("${HOME}", annotations=HARMLESS),
            tool("search", annotations={"readOnlyHint": True}),
            tool("wipe"),
        ],
        prompts=[{"name": "hello"}],
        resources=[{"name": "a", "uri": "db://a"}],
        resourceTemplates=[{"name": "t", "uriTemplate": "db://rows/{id}"}],
    )


async def test_what_init_writes_passes_check_and_serves(tmp_path, listing):
    entry = listing.backend | {"env": {"API_KEY": "hunter2"}, "alwaysAllow": ["wipe"]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"My Files": entry}}))
    config = tmp_path / "new/gateway.yaml"
    result = await asyncio.to_thread(run, "init", config, str(tmp_path / "mcp.json"))
    assert result.exit_code == 0 and "API_KEY" in result.output and "alwaysAllow" in result.output
    policy = (tmp_path / "new/policies/My_Files.yaml").read_text()
    assert "hunter2" not in config.read_text() + policy + result.output
    assert yaml.safe_load(policy.replace("\n  no:", "\n  'no':")) == {
        "backend": "My Files",
        "defaults": {"tenants": ["default"]},
        "tools": {"read": "allow", "no": "allow", "files.stat": "allow", "search": "deny", "wipe": "deny"},
        "prompts": {"hello": "deny"},
        "resources": None,
    }
    assert '# "db://rows/*": allow' in policy
    assert (await asyncio.to_thread(run, "check", config, "--live", "--strict")).exit_code == 0

    written = yaml.safe_load(config.read_text())
    gateway = Gateway(config.parent, {}, issuers=written["issuers"])
    gateway.config["backends"] = written["backends"]
    gateway.write_config()
    try:
        client = await (await gateway.start()).client(tenant="default")
        assert (await client.call("My_Files_read")).text == "done" and len(await client.names()) == 3
        assert await (await gateway.client(tenant="globex")).names() == []
    finally:
        await gateway.close()


def test_init_takes_a_command_and_overwrites_nothing(tmp_path, listing):
    config, command = tmp_path / "gateway.yaml", ["--", listing.backend["command"], *listing.backend["args"]]
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/b.yaml").write_text("backend: other")
    assert run("init", config, "--name", "b", *command).exit_code == 0
    files = {path: path.read_bytes() for path in (config, *(tmp_path / "policies").iterdir())}
    assert len(files) == 3 and files[tmp_path / "policies/b.yaml"] == b"backend: other"
    assert "exists" in run("init", config, *command).output
    assert "b: kept" in run("init", config).output
    assert files == {path: path.read_bytes() for path in files}


async def test_init_takes_a_url(tmp_path, backend):
    url = (await backend("modern", "http")).config["url"]
    result = await asyncio.to_thread(run, "init", tmp_path / "gateway.yaml", url)
    assert result.exit_code == 0 and ": deny" in (tmp_path / "policies/remote.yaml").read_text()


def test_a_backend_that_cannot_be_asked_is_finished_by_a_second_run(tmp_path, listing):
    servers = {"now": listing.backend, "later": listing.backend | {"env": {"KEY": "${input:crm-key}"}}}
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": servers}))
    result = run("init", tmp_path / "gateway.yaml", str(tmp_path / "mcp.json"))
    assert result.exit_code == 1 and "later: cannot be asked" in result.output and "CRM_KEY" in result.output
    assert os.listdir(tmp_path / "policies") == ["now.yaml"]
    os.environ["CRM_KEY"] = "given"
    assert run("init", tmp_path / "gateway.yaml").exit_code == 0
    assert sorted(os.listdir(tmp_path / "policies")) == ["later.yaml", "now.yaml"]


def test_a_child_that_fails_to_start_is_quoted_without_its_secrets(tmp_path):
    script = 'printf "no \\033[2Jfolder for $API_TOKEN\\n" >&2; exit 1'
    server = {"command": "sh", "args": ["-c", script], "env": {"API_TOKEN": "Zq81hT4xw0"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": {"odd": server}}))
    result = run("init", tmp_path / "gateway.yaml", str(tmp_path / "mcp.json"))
    assert result.exit_code == 1 and r"odd said: no \x1b[2Jfolder for [redacted]" in result.output


@pytest.mark.parametrize("entry", [{"url": "ftp://a"}, {"command": "a", "args": "b"}, {"command": ""}, 1])
def test_a_bad_entry_is_named_and_nothing_is_written(tmp_path, entry):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"odd": entry}}))
    result = run("init", tmp_path / "gateway.yaml", str(tmp_path / "mcp.json"))
    assert result.exit_code == 1 and "odd" in result.output and os.listdir(tmp_path) == ["mcp.json"]


@pytest.mark.parametrize(
    "text",
    [
        '{"mcpServers": {"a": {"url": "https://a.test//b"}}}',
        '\ufeff{\r\n// mine\r\n"servers": {"a": {"url": "https://a.test//b", /* x */ },}, "inputs": []}',
        '{"editor.tabSize": 2, "mcp": {"servers": {"a": {"url": "https://a.test//b"}}}}',
        '{"a": {"url": "https://a.test//b"}}',
    ],
)
def test_clients_files_as_they_are_saved(tmp_path, text):
    (tmp_path / "mcp.json").write_text(text, encoding="utf-8")
    assert read_servers(tmp_path / "mcp.json") == {"a": {"url": "https://a.test//b"}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("/*\n*/\n{]", "mcp.json:3: is not JSON"), ("[]", "names no server"), ('{"a": 1, "a": 1}', "repeated")],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, text, cause):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_servers(tmp_path / "mcp.json")


@pytest.mark.parametrize(
    ("server", "entry"),
    [
        (
            {"env": {"GH_TOKEN": "s3", "PORT": 80, "AUTH": True}},
            {"env": {"GH_TOKEN": "${GH_TOKEN}", "PORT": "80", "AUTH": "true"}},
        ),
        ({"env": {"DB": "postgres://u:s3@db/a"}}, {"env": {"DB": "${DB}"}}),
        ({"env": {"DB": "postgres://reader@db/a"}}, None),
        ({"env": {"H": '{"Authorization": "Bearer s3"}'}}, {"env": {"H": "${H}"}}),
        ({"env": {"A": "${env:B}/${C:-c}"}}, {"env": {"A": "${B}/${C:-c}"}}),
        (
            {"args": ["--api-key", "s3", "--port", 1.5]},
            {"args": ["--api-key", "${X_API_KEY}", "--port", "1.5"]},
        ),
        ({"args": ["-y", "--token=s3"]}, {"args": ["-y", "--token=${X_TOKEN}"]}),
        ({"args": ["-e", "MY_SECRET=s3"]}, {"args": ["-e", "MY_SECRET=${MY_SECRET}"]}),
        (
            {"args": ["-H", "Authorization: Bearer s3"]},
            {"args": ["-H", "Authorization: Bearer ${X_AUTHORIZATION}"]},
        ),
        ({"args": ["--key", "s3", "--key", "s3b"]}, {"args": ["--key", "${X_KEY}", "--key", "${X_KEY_2}"]}),
        ({"args": ["ghp_s3" + "a1" * 15]}, {"args": ["${X_ARG}"]}),
        ({"args": ["-y", "@a/auth-server@1.2", "img@sha256:" + "a1" * 32]}, None),
        ({"env": {"MAX_TOKENS": "4096", "GIT_AUTHOR": "ann"}, "args": ["--auth-mode", "oauth"]}, None),
        ({"command": "npx -y 'a b'"}, {"command": "npx", "args": ["-y", "a b"]}),
        ({"url": "https://a.test/?api_key=s3", "type": "sse"}, {"url": "${X_URL}", "type": "sse"}),
        (
            {"url": "https://a.test", "headers": {"Authorization": "Bearer s3", "X-Org": "acme"}},
            {
                "url": "https://a.test",
                "headers": {"Authorization": "Bearer ${X_AUTHORIZATION}", "X-Org": "acme"},
            },
        ),
    ],
)
def test_secrets_become_variables_and_the_rest_stays(tmp_path, server, entry):
    local = {} if "url" in server else {"command": "run"}
    importer = Importer(tmp_path, tmp_path)
    assert importer.backend("x", local | server) == local | (entry or server)
    assert ("s3" in str(importer.secrets)) == ("s3" in str(server))


def test_a_variable_for_a_nameless_argument_says_what_it_stands_for(tmp_path):
    importer = Importer(tmp_path, tmp_path)
    importer.backend("x", {"command": "run", "args": ["postgresql://u:s3@db/a", "ghp_s3" + "a1" * 15]})
    assert importer.variables == {
        "X_ARG": "x: the whole postgresql:// URL in its arguments",
        "X_ARG_2": "x: one of its arguments",
    }


def test_paths_keep_their_meaning_in_another_folder(tmp_path):
    entry = Importer(tmp_path, tmp_path / "etc").backend(
        "x", {"command": "./run", "args": ["${workspaceFolder}/a"]}
    )
    assert entry == {"command": "./run", "args": [f"{tmp_path}/a"], "cwd": str(tmp_path)}
