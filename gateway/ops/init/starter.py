"""The texts that `init` writes."""

import json
import re
from collections.abc import Iterator

import msgspec
import yaml

from gateway.ops.init.labels import proposed_labels
from gateway.ops.init.recipes.applying import AppliedRecipe
from gateway.ops.init.recipes.policy import argument_rules, entry_for
from gateway.ops.init.tool_filters import CONFIG_KEY, ToolFilter
from gateway.ops.inventory import Inventory
from gateway.ops.text import printable
from gateway.policy.arguments.declared import declared_arguments
from gateway.policy.uris import read_uri
from gateway.protocol.apps import page_of
from gateway.protocol.messages import Json, object_at

_CONFIG = """\
# The URL that clients use. Beyond this machine, it must be https.
url: http://127.0.0.1:8080/mcp
listen: 127.0.0.1:8080

# Whose tokens are accepted. `local` is the gateway's own key: see `mcp-gateway token`.
issuers:
  - issuer: local

# What each backend may do is in policies/.
"""
_FROM_ANNOTATIONS = """\
# Whatever is not allowed here is denied. Tools that claim to be read-only, and to reach nothing
# outside, start as allowed. That is only the server's own word, so review them too.
# Then run `mcp-gateway check --live`.
# The labels for flow rules are guesses. Add `untrusted: true` wherever outsiders can write the text.
"""
_FROM_RECIPE = """\
# Whatever is not allowed here is denied. These rules are from the recipe for {name}: review them.
# A tool with `confirm` asks its user before each call. Then run `mcp-gateway check --live`.
"""
_POLICY = """\
backend: {backend}

# Holds for every entry below. Add each tenant that may use this backend; without `tenants`, all may.
defaults:
  tenants: [{tenant}]
"""
_EXAMPLE_RULES = """\
# Rules for every tool and prompt that has the argument, such as:
# arguments:
#   path: {under: "/srv/data/{tenant}"}
#   url: {hosts: [docs.example.com]}
"""
_COMMENT_WIDTH = 104


def config_text(backends: Json, filters: dict[str, ToolFilter]) -> str:
    """Returns a config for use on this machine, with these backends."""
    text = _CONFIG + _yaml({"backends": backends})
    if filters:
        text += "\n# The tools that the client offered. Only `init` reads this, when it writes a policy.\n"
        text += _yaml({CONFIG_KEY: msgspec.to_builtins(filters)})
    return text


def _yaml(value: Json) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=2**16)


def one_line(value: object) -> str:
    """Returns a value as YAML on one line."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**16).strip()[1:-1]


def policy_text(
    backend: str, inventory: Inventory, offered: ToolFilter, tenant: str, recipe: AppliedRecipe | None
) -> str:
    """Returns a policy that lists all that the backend offers, and allows one tenant a safe part of it."""
    origin = _FROM_RECIPE.format(name=recipe.recipe.name) if recipe else _FROM_ANNOTATIONS
    lines = [origin + _POLICY.format(backend=_quoted(backend), tenant=_quoted(tenant))]
    declared = {name for item in (*inventory.tools, *inventory.prompts) for name in declared_arguments(item)}
    if rules := argument_rules(recipe, declared) if recipe else {}:
        lines += ["# Rules for every tool and prompt that has the argument.", "arguments:"]
        lines += [*(f"  {name}: {one_line(rule)}" for name, rule in rules.items()), ""]
    else:
        lines.append(_EXAMPLE_RULES)
    for kind, definitions in {"tools": inventory.tools, "prompts": inventory.prompts}.items():
        if definitions:
            lines.append(f"{kind}:")
            for definition in {each["name"]: each for each in definitions}.values():
                lines += _entry(definition, *starter_entry(definition, kind, offered, recipe))
            lines.append("")
    lines += _resource_lines(inventory, offered)
    return "\n".join(lines).rstrip() + "\n"


def _resource_lines(inventory: Inventory, offered: ToolFilter) -> list[str]:
    """Allows the pages of MCP Apps, which are a tool's user interface, and lists the rest as comments."""
    named = (page_of(tool) for tool in inventory.tools if offered.offers(tool["name"]))
    pages = dict.fromkeys(uri for uri in named if uri and _is_literal_page(uri))
    uris = [str(resource.get("uri")) for resource in inventory.resources]
    uris += [
        re.sub(r"(\{[^{}]*\})+", "*", str(template.get("uriTemplate"))) for template in inventory.templates
    ]
    others = [uri for uri in dict.fromkeys(uris) if uri not in pages]
    lines = ["resources:"] if pages or others else []
    if pages:
        lines.append(
            "  # Clients show these pages with a tool's result. Allow the tools that they call, too."
        )
        lines += [f"  {json.dumps(uri)}: allow" for uri in pages]
    if others:
        lines.append("  # Take the # from those that may be read.")
        lines += [f"  # {printable(json.dumps(uri, ensure_ascii=False))}: allow" for uri in others]
    return lines


def _is_literal_page(uri: str) -> bool:
    """The backend chose this text, so it must be one `ui://` page, and no pattern, variable or file."""
    read = read_uri(uri) if re.fullmatch(r"ui://[\w./@+~-]{1,512}", uri, re.ASCII) else None
    return read is not None and read.normal == uri


def _quoted(name: str) -> str:
    return json.dumps(name.replace("${", "$${"), ensure_ascii=False)


def starter_entry(
    definition: Json, kind: str, offered: ToolFilter, recipe: AppliedRecipe | None
) -> tuple[str | Json, str]:
    """Returns the policy's entry for a tool or a prompt, and the reason to give if that is a denial."""
    name, hints = definition["name"], object_at(definition, "annotations")
    if not _is_literal_name(name):
        return "deny", ""
    if kind == "tools" and not offered.offers(name):
        return "deny", "switched off in the client"
    if recipe:
        from_recipe = entry_for(recipe, kind, name)
        return (from_recipe, "") if from_recipe else ("deny", "not in the recipe")
    if kind == "prompts":
        return "deny", ""
    entry = proposed_labels(definition) or "allow"
    if hints.get("readOnlyHint") is not True:
        return "deny", f"may change things. To allow it: {one_line(entry)}"
    if hints.get("openWorldHint") is not False:
        return "deny", f"may reach outside. To allow it: {one_line(entry)}"
    return entry, ""


def _is_literal_name(name: str) -> bool:
    """Returns whether a policy can name it exactly. A `*` or `${` would be read as a pattern or variable."""
    return bool(re.fullmatch(r"[\w./:@+ -]{1,128}", name))


def _entry(definition: Json, entry: str | Json, reason: str) -> Iterator[str]:
    name = definition["name"]
    if description := " ".join(str(definition.get("description") or "").split()):
        yield _comment(description)
    if arguments := declared_arguments(definition):
        yield _comment(f"Arguments: {', '.join(arguments)}")
    key = name if re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
    if not _is_literal_name(name):
        yield _comment(f"Denied, and only a pattern can name it: {key}")
    elif reason:
        yield f"  {key}: {entry}  # {reason}"
    else:
        yield f"  {key}: {one_line(entry)}"


def _comment(text: str) -> str:
    text = printable(text[: _COMMENT_WIDTH + 1])
    return f"  # {text if len(text) <= _COMMENT_WIDTH else text[: _COMMENT_WIDTH - 3] + '...'}"
