"""Hides the arguments that `set` supplies from tool lists, and masks private ones in prompts and logs."""

from collections.abc import Iterator
from typing import Any

from gateway.config.template import Template
from gateway.output.redaction.redactor import MARK
from gateway.output.redaction.secret_names import names_a_secret_claim
from gateway.policy.arguments.declared import branches_of
from gateway.policy.arguments.rules import Rule
from gateway.protocol.messages import Json, object_at


def hide_set_values(rules: dict[str, Rule], schema: Any, root: Json) -> None:
    """Removes the arguments that `set` supplies from a schema, in place."""
    for branch in branches_of(schema, root):
        members = object_at(branch, "properties")
        for name, rule in rules.items():
            if rule.set:
                members.pop(name, None)
                if type(branch.get("required")) is list:
                    branch["required"] = [key for key in branch["required"] if key != name]
            else:
                _hide_within(rule, members.get(name), root)


def _hide_within(rule: Rule, schema: Any, root: Json) -> None:
    hide_set_values(rule.properties or {}, schema, root)
    if rule.items:
        for branch in branches_of(schema, root):
            _hide_within(rule.items, branch.get("items"), root)


def private_values(name: str, value: Any) -> Iterator[tuple[str, Template]]:
    """Yields each `set` value that must not be shown, with the key that it is sent under."""
    if isinstance(value, Rule):
        for part in (value.set and value.set.value, value.properties, value.items):
            yield from private_values(name, part)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from private_values(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from private_values(name, item)
    elif isinstance(value, Template) and (value.is_private or _has_secret_claim(value)):
        yield name, value


def _has_secret_claim(template: Template) -> bool:
    """An approver or an outside check must not get such a claim."""
    return any(part.kind == "claims" and names_a_secret_claim(part.text) for part in template.parts)


def masked(rules: dict[str, Rule], sent: Json) -> Json:
    """Returns the arguments with a redaction mark in place of each private `set` value."""
    return sent | {name: _masked(rule, sent[name]) for name, rule in rules.items() if name in sent}


def _masked(rule: Rule, value: Any) -> Any:
    if rule.set:
        return MARK if any(private_values("", rule)) else value
    if rule.items and type(value) is list:
        return [_masked(rule.items, item) for item in value]
    return masked(rule.properties, value) if rule.properties and type(value) is dict else value
