"""The manual points only at things that exist."""

import re

import click
import pytest

from gateway.cli import main
from gateway.config.backends import BackendSettings
from gateway.config.reader import keys_of
from gateway.config.settings import LimitOverrides, Limits, ServerSettings, Settings
from tests.support.gateway import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    tests = "".join(file.read_text() for file in ROOT.glob("tests/*/test_*.py"))
    assert [
        name for name in re.findall(r"`(test_\w+)`", page.read_text()) if f"def {name}(" not in tests
    ] == []
    assert page.name == "README.md" or f"docs/{page.name}" in (ROOT / "README.md").read_text()


def test_every_key_is_documented_and_every_limit_can_be_overridden():
    pages = ("configuration.md", "backends.md", "limits.md")
    manual = "".join((ROOT / "docs" / name).read_text() for name in pages)
    sections = (Settings, BackendSettings, Limits, ServerSettings)
    assert [key for section in sections for key in keys_of(section) if f"`{key}`" not in manual] == []
    assert keys_of(Limits).keys() == keys_of(LimitOverrides).keys()


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([a-z_/]+(?:/|\.py))`", (ROOT / "docs" / "architecture.md").read_text())
    missing = [
        path for path in named if not (ROOT / "gateway" / path).exists() and not (ROOT / path).exists()
    ]
    assert len(named) > 50
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_options_that_a_page_shows_exist(page):
    # A command's options end at `--`, at a comment, or where its line or its backticks end.
    shown = re.findall(
        r"(?:^|[`(]|\$ )mcp-gateway ([a-z]+)((?:(?! -- )[^`#|\n])*)", page.read_text(), re.MULTILINE
    )
    for name, rest in shown:
        command = main.get_command(click.Context(main), name)
        assert command, name
        known = {option for parameter in command.params for option in parameter.opts}
        assert set(re.findall(r" (--?[a-z-]+)", rest)) <= known, name + rest


def test_help_describes_every_command_in_full_and_every_option():
    context = click.Context(main)
    for name in main.list_commands(context):
        command = main.get_command(context, name)
        assert not command.get_short_help_str(limit=63).endswith("..."), name
        options = [each for each in command.params if isinstance(each, click.Option)]
        assert [option.name for option in options if not option.help] == [], name
