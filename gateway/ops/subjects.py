"""The tools, prompts and resources of a backend, each with the entry of the policy that decides on it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gateway.config.reader import nearest
from gateway.config.settings import Settings
from gateway.ops.errors import OperationError
from gateway.policy.entries import Entry
from gateway.policy.policies import Policies
from gateway.policy.wording import is_for_tenant
from gateway.protocol.messages import LIST_KINDS, Json, ListKind
from gateway.protocol.names import public_name

ListedTools: TypeAlias = Callable[[str, str | None], list[Json] | None]
"""Returns the tools that a backend has listed to a tenant, or to any. None if it has not been asked."""


class Subject(NamedTuple):
    """Something that a caller may be allowed to use."""

    backend: str
    kind: ListKind
    own_name: str
    """It may be a pattern, which stands for whatever else the backend has."""
    audited_name: str
    """With the backend's prefix, and before any override."""
    shown_name: str
    entry: Entry | None


def subject_of(
    settings: Settings, policies: Policies, backend: str, kind: ListKind, own_name: str
) -> Subject:
    policy, prefix = policies.by_backend.get(backend), settings.backends[backend].prefix_as(backend)
    entry = None
    if kind == "resources" or "*" in own_name:
        entry = (
            next((each for each in policy.entries(kind) if each.key == own_name), None) if policy else None
        )
    if entry is None and policy and kind != "resources":
        entry = policy.names[kind].find(own_name)
    if kind == "resources":
        return Subject(backend, kind, own_name, own_name, own_name, entry)
    audited = (
        prefix + own_name
        if entry and "*" in own_name and entry.key == own_name
        else public_name(prefix, own_name)
    )
    shown = policy.overrides.shown_name(audited) if policy else audited
    return Subject(backend, kind, own_name, audited, shown, entry)


def written_names(policies: Policies, backend: str, kind: ListKind) -> list[str]:
    """Returns the names and patterns that the policy and the pins have."""
    policy = policies.by_backend.get(backend)
    names = [str(entry.key) for entry in policy.entries(kind)] if policy else []
    return names + [str(each.get("name")) for each in policies.pinned_definitions(backend, kind)]


def subjects_of(
    settings: Settings, policies: Policies, backend: str, tools: list[Json] | None
) -> Iterator[Subject]:
    for kind in LIST_KINDS:
        for name in _own_names(policies, backend, kind, tools):
            yield subject_of(settings, policies, backend, kind, name)


def _own_names(policies: Policies, backend: str, kind: ListKind, tools: list[Json] | None) -> list[str]:
    """Where the backend's own list is known, its tools take the place of the policy's patterns."""
    names = written_names(policies, backend, kind)
    if kind == "tools" and tools is not None:
        names = [tool["name"] for tool in tools] + [name for name in names if "*" not in name]
    return list(dict.fromkeys(names))


def find_tools(
    settings: Settings, policies: Policies, listed: dict[str, list[Json] | None], name: str
) -> list[Subject]:
    """Returns the tools that a name may mean, as clients know it or else as a backend does.

    `listed` has the backends to look in, each with its tools if they are known.
    """
    known = []
    for backend, tools in listed.items():
        prefix, policy = settings.backends[backend].prefix_as(backend), policies.by_backend.get(backend)
        renamed = policy.overrides.own_name(name) if policy else None
        for own in _own_names(policies, backend, "tools", tools):
            if "*" not in own and (own in (name, renamed) or public_name(prefix, own) == name):
                known.append(subject_of(settings, policies, backend, "tools", own))
    found = [each for each in known if each.shown_name == name]
    found = found or [each for each in known if each.audited_name == name]
    for backend, tools in listed.items():
        prefix = settings.backends[backend].prefix_as(backend)
        if tools is None and name.startswith(prefix) and all(each.backend != backend for each in found):
            policy = policies.by_backend.get(backend)
            own_name = (policy and policy.overrides.own_name(name)) or name.removeprefix(prefix)
            guessed = subject_of(settings, policies, backend, "tools", own_name)
            if guessed.entry and "*" not in name:
                found.append(guessed)
    return found or [each for each in known if each.own_name == name]


def is_offered_to(entry: Entry | None, tenant: str | None) -> bool:
    """Whether the entry could allow anyone of this tenant. None is any tenant."""
    if entry is None or (entry.default_conditions and not is_for_tenant(entry.default_conditions, tenant)):
        return False
    return any(is_for_tenant(grant, tenant) for grant in entry.grants)


def visible_backends(settings: Settings, policies: Policies, tenant: str | None) -> list[str]:
    """Returns all backends, or those that could serve this tenant. Its operator must not learn of others."""
    return [str(name) for name in settings.backends if tenant is None or is_in_use(policies, name, tenant)]


def is_in_use(policies: Policies, backend: str, tenant: str | None = None) -> bool:
    policy = policies.by_backend.get(backend)
    if policy is None:
        return False
    return any(is_offered_to(entry, tenant) for kind in LIST_KINDS for entry in policy.entries(kind))


def choose_backends(
    settings: Settings, policies: Policies, tenant: str | None, name: str | None
) -> list[str]:
    """Returns the named backend, or all that are visible. Raises OperationError for an unknown one."""
    visible = visible_backends(settings, policies, tenant)
    if name is None:
        return visible
    if name not in visible:
        raise OperationError(f"There is no backend {name!r}{nearest(name, visible) if visible else ''}")
    return [name]
