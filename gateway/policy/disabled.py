"""The backends and tools that operators have switched off with `mcp-gateway disable`."""

import msgspec

from gateway.policy.decision import Decision

DISABLED = Decision(rule="disabled", why="an operator has switched it off; `mcp-gateway enable` undoes that")


class Switch(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Says that a backend, or one of its tools, is off. It is stored, so no field may be removed."""

    backend: str
    tool: str | None = None
    """The backend's own name, so that a new prefix or override does not bring the tool back."""
    tenant: str | None = None
    """None is every tenant."""
    by: str = ""
    by_tenant: bool = False
    """Whether `by` operates only this tenant. The tenant's operators cannot undo any other switch."""
    since: str = ""
    lifted: bool = False
    changed: int = 0
    """Orders the switches for one target. It is in milliseconds since the epoch, unless `by_tenant`."""

    @property
    def target(self) -> dict[str, str]:
        named = {"backend": self.backend, "tool": self.tool, "tenant": self.tenant}
        return {key: value for key, value in named.items() if value is not None}

    def describe(self) -> str:
        what = f"the backend {self.backend}"
        if self.tool is not None:
            what = f"the tool `{self.tool}` of {what}"
        return what if self.tenant is None else f"{what}, for the tenant {self.tenant}"


class DisabledTable:
    """The switches that are in force, indexed."""

    def __init__(self, switches: list[Switch], *, is_known: bool = True) -> None:
        self.switches = switches
        self._is_known = is_known
        self._off = {(switch.backend, switch.tool, switch.tenant) for switch in switches}

    def covers(self, backend: str, tool: str | None, tenant: str | None) -> bool:
        """Without a tool, whether the whole backend is off. While the switches are not known, all is."""
        off = self._off
        if not self._is_known or (backend, None, None) in off or (backend, None, tenant) in off:
            return True
        return (backend, tool, None) in off or (backend, tool, tenant) in off
