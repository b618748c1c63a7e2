"""What recipes make of an entry. tests/interop runs the real servers."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from gateway.ops.init.config_file import import_config
from gateway.ops.init.recipes.applying import apply_recipe, recipes_in_config
from gateway.ops.init.recipes.library import all_recipes, find_recipe
from gateway.ops.init.sources import ServerSource, read_source
from gateway.ops.init.starter import config_text, policy_text
from gateway.ops.init.tool_filters import ToolFilter
from gateway.ops.inventory import Inventory
from tests.policy.helpers import run, tool

MEMORY = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-memory"]}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def entry_of(line, folder, **keys):
    command, *args = line.split()
    return apply_recipe({"command": command, "args": args} | keys, folder).entry


@pytest.mark.parametrize("recipe", all_recipes(), ids=lambda recipe: recipe.name)
def test_each_recipe_gives_files_that_load_and_that_it_would_not_change(tmp_path, recipe):
    command, package = ("npx", recipe.npm[0]) if recipe.npm else ("uvx", recipe.pypi[0])
    args = [package, *(["--repository", "/srv/a"] if recipe.folders else [])]
    config = import_config(
        tmp_path / "gateway.yaml", ServerSource({"a": {"command": command, "args": args}}, tmp_path)
    )
    config.write()
    names = [name.replace("*", "x") for key in recipe.tools for name in key.split()]
    inventory = Inventory("", [tool(name, *recipe.arguments) for name in [*names, "brand-new"]], [], [], [])
    text = policy_text("a", inventory, ToolFilter(), "default", config.recipes["a"])
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/a.yaml").write_text(text)
    result = run("check", config.path, "--strict")
    assert result.exit_code == 0, result.output
    tools = yaml.safe_load(text)["tools"]
    assert tools[names[0]] != "deny"
    assert tools["brand-new"] == "deny"
    filtered = policy_text("a", inventory, ToolFilter(exclude=(names[0],)), "default", config.recipes["a"])
    assert yaml.safe_load(filtered)["tools"][names[0]] == "deny"
    assert recipes_in_config(config.path)["a"].changes == {}


def test_the_docs_list_each_recipe_on_the_right_side():
    docs = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    were_run, _, were_not = docs.partition("**not been run**")
    for recipe in all_recipes():
        row = f"| `{recipe.name}` | `{(recipe.npm or recipe.pypi)[0]}` {recipe.version} |"
        row += " user |" if recipe.keeps_state else " tenant |"
        assert row in (were_run if recipe.was_run else were_not)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("npx -y @playwright/mcp@latest --headless", "playwright"),
        ("npx -p @playwright/mcp playwright-mcp", "playwright"),
        ("uv tool run --python 3.12 MCP_Server_Git==1.0", "git"),
        ("uvx --from redis-mcp-server@latest redis-mcp-server", "redis"),
        ("/opt/venv/bin/python -m mcp_server_time", "time"),
        ("/usr/local/bin/mcp-server-memory", "memory"),
        ("npx mcp-server-git", None),
        ("uvx --from another mcp-server-git", None),
        ("uvx mcp-server-git-extra", None),
        ("docker run mcp-server-git", None),
    ],
)
def test_which_recipe_a_command_gets(line, name):
    command, *args = line.split()
    match = find_recipe(command, args)
    assert (match.recipe.name if match else None) == name


def test_what_the_entry_sets_is_kept(tmp_path):
    own = {"isolation": "user", "sandbox": {"network": True}}
    assert entry_of("uvx mcp-server-time", tmp_path, **own).items() >= own.items()
    assert entry_of("uvx mcp-server-time", tmp_path, sandbox="off")["sandbox"] == "off"
    assert "isolation" not in entry_of("npx @modelcontextprotocol/server-filesystem /srv/{user}", tmp_path)
    args = entry_of("npx chrome-devtools-mcp --headless=false --browser-url=http://a.test", tmp_path)["args"]
    assert "--headless" not in args
    assert "--executable-path" not in args


@pytest.mark.parametrize(
    ("line", "env", "network"),
    [
        ("npx @modelcontextprotocol/server-postgres postgresql://db.test/a", {}, ["db.test:5432"]),
        ("npx @modelcontextprotocol/server-postgres ${DB}", {}, ["[fd00::1]:6432"]),
        ("npx @modelcontextprotocol/server-postgres ${NOT_SET}", {}, None),
        ("npx @modelcontextprotocol/server-postgres postgresql:///a", {}, None),
        ("uvx redis-mcp-server", {}, ["127.0.0.1:6379"]),
        (
            "uvx redis-mcp-server --port 7000",
            {"REDIS_HOST": "r.test", "REDIS_PWD": "${NOT_SET}"},
            ["r.test:7000"],
        ),
        ("uvx redis-mcp-server --cluster-mode", {}, None),
        ("npx mongodb-mcp-server", {"MDB_MCP_CONNECTION_STRING": "mongodb+srv://m.test"}, None),
        ("npx firecrawl-mcp", {"FIRECRAWL_API_URL": "https://own.test"}, None),
    ],
)
def test_a_server_gets_the_address_that_its_entry_names(tmp_path, line, env, network):
    os.environ["DB"] = "postgres://u:secret@[fd00::1]:6432/a"
    assert entry_of(line, tmp_path, env=env).get("sandbox", {}).get("network") == network


def test_a_named_memory_file_has_one_writer(tmp_path):
    entry = apply_recipe(MEMORY | {"env": {"MEMORY_FILE_PATH": "notes/m.jsonl"}}, tmp_path).entry
    assert entry["isolation"] == "shared"
    assert entry["env"] == {"MEMORY_FILE_PATH": f"{tmp_path}/notes/m.jsonl"}
    assert entry["sandbox"]["write"] == [f"{tmp_path}/notes"]


def test_a_database_beside_the_config_gets_a_folder_unless_it_exists(tmp_path):
    prompt = {"id": "db_path", "type": "promptString", "default": "${workspaceFolder}/db.sqlite"}
    server = {"command": "uvx", "args": ["mcp-server-sqlite", "--db-path", "${input:db_path}"]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcp": {"inputs": [prompt], "servers": {"a": server}}}))
    source = read_source((str(tmp_path / "mcp.json"),), None)
    new = import_config(tmp_path / "gateway.yaml", source).recipes["a"]
    assert new.entry["args"][-1] == f"{tmp_path}/sqlite-data/db.sqlite"
    assert new.entry["sandbox"]["write"] == [f"{tmp_path}/sqlite-data"]
    (tmp_path / "db.sqlite").touch()
    existing = import_config(tmp_path / "gateway.yaml", source).recipes["a"]
    assert existing.entry["args"][-1] == f"{tmp_path}/db.sqlite"
    assert "can only be read" in existing.notes[0]


def test_a_repository_that_holds_the_config_keeps_its_dot_files(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".gitignore").touch()
    entry = entry_of("uvx mcp-server-git -r .", tmp_path)
    assert entry["sandbox"]["write"] == [f"{tmp_path}/.git", f"{tmp_path}/.gitignore"]
    assert "write" not in entry_of(f"uvx mcp-server-git -r {tmp_path}", tmp_path / "../gateway")["sandbox"]


def test_a_server_with_no_folder_allows_nothing(tmp_path):
    applied = apply_recipe({"command": "uvx", "args": ["mcp-server-git"]}, tmp_path)
    inventory = Inventory("", [tool("git_status", "repo_path")], [], [], [])
    assert "git_status: deny" in policy_text("a", inventory, ToolFilter(), "default", applied)
    assert "--repository" in applied.notes[0]


def test_init_says_what_it_applies_and_edits_no_existing_config(tmp_path):
    config, command = (
        tmp_path / "gateway.yaml",
        ["--name", "t", "--", sys.executable, "-m", "mcp_server_time"],
    )
    assert "recipe" not in run("init", config, "--no-recipes", *command).output
    before = config.read_text()
    assert "isolation" not in before
    (tmp_path / "policies/t.yaml").unlink()
    output = run("init", config).output
    assert "t: using the recipe for time." in output
    assert "gateway.yaml: sandbox: {network: false}, isolation: tenant" in output
    assert config.read_text() == before
    assert "convert_time: {private: false}" in (tmp_path / "policies/t.yaml").read_text()


def test_init_makes_a_recipes_folder_for_an_entry_that_was_written_by_hand(tmp_path):
    server = tmp_path / "markitdown-mcp"
    server.write_text(f"#!/bin/sh\nexec {sys.executable} -m mcp_server_time\n")
    server.chmod(0o755)
    config = tmp_path / "gateway.yaml"
    backends = {"files": {"command": str(server), "sandbox": "off"}}
    config.write_text(config_text(backends, {}))
    result = run("init", config)
    assert "files: using the recipe for markitdown." in result.output, result.output
    assert (tmp_path / "documents").is_dir()
