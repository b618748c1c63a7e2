"""The `console` section: who may open the operator's console after signing in at their provider."""

from gateway.base.principal import Principal
from gateway.config.conditions import Conditions
from gateway.config.reader import ExactName, KeyProblem, Section


class OperatorSettings(Conditions, frozen=True, kw_only=True):
    """One entry of `console.operators`. It names people by `groups`, `users` or `claims`."""

    tenant: ExactName
    """The tenant that they belong to. Each tenant names its own groups, so a group alone proves nothing."""
    all_tenants: bool = False
    """Whether they see and steer every tenant. Otherwise they are confined to their own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tenants is not None or (self.unless and self.unless.tenants):
            raise KeyProblem(
                "tenant",
                "names the one tenant of these operators, so remove `tenants`. For another tenant, add "
                "another entry",
            )
        for key in ("scopes", "clients"):
            if getattr(self, key) or getattr(self.unless, key, None):
                raise ValueError(f"a browser's sign-in has no {key}; use `groups`, `users` or `claims`")
        if not self.lists():
            raise ValueError(
                "give `groups`, `users` or `claims`, or everyone in the tenant would be an operator"
            )


class ConsoleSettings(Section, frozen=True, kw_only=True):
    """The `console` section."""

    operators: tuple[OperatorSettings, ...] = ()
    """Who may open the console by signing in. A link from `mcp-gateway console` needs no entry."""

    def entries_for(self, caller: Principal) -> list[OperatorSettings]:
        return [entry for entry in self.operators if entry.tenant == caller.tenant and entry.admits(caller)]
