"""Who is calling. Made from a validated token, and holds no part of it that grants access."""

import functools
import math
from typing import Any

import msgspec

from gateway.base.claims import packed_claim

MAX_CLAIM_LENGTH = 256
DYNAMIC_PREFIX = "dynamic:"
"""Begins the id of a client that has registered itself at the gateway."""


class Principal(msgspec.Struct, frozen=True, cache_hash=True, kw_only=True, dict=True):
    """A caller's identity, and the scopes and groups that policies decide by."""

    tenant: str
    user: str
    name: str = ""
    """The user's email address or login name. It is shown to operators, and never decides access."""
    client: str = ""
    client_is_dynamic: bool = False
    """Whether the client registered itself. Anyone can do that, so its id proves nothing."""
    issuer: str = ""
    scopes: frozenset[str] = frozenset()
    groups: frozenset[str] | None = frozenset()
    """Groups and roles. None when the provider left them out for size: then nothing is known."""
    claims: str = ""
    """The token's claims, from `pack_claims`. Read one with `claim`."""
    token_id: str = ""
    key_id: str = ""
    """Which of the gateway's own keys signed the token. Empty for a provider's token."""
    expires: float = math.inf
    """Seconds since the epoch."""
    token_endpoints: frozenset[str] | None = None
    """The only endpoints that the token is for. None if it is for the gateway's `url`, and so for all."""
    endpoint: str = ""
    """The name of the endpoint that is being called. Empty at the gateway's `url` itself."""

    @functools.cached_property
    def key(self) -> str:
        """Names this user among all tenants. The length tells (`a:b`, `c`) from (`a`, `b:c`)."""
        return f"{len(self.tenant)}:{self.tenant}:{self.user}"

    @property
    def key_at_endpoint(self) -> str:
        """What sessions, states, task ids and cursors are sealed with, so that they open nowhere else."""
        return f"@{len(self.endpoint)}:{self.endpoint}:{self.key}" if self.endpoint else self.key

    @property
    def client_is_unknown(self) -> bool:
        """Whether it could be any client: it registered itself, or the provider does not name it."""
        is_providers_token = bool(self.issuer) and not self.key_id
        return self.client_is_dynamic or (is_providers_token and not self.client)

    def claim(self, path: str) -> Any:
        """Returns the value of a claim, None if it is missing, or LEFT_OUT if it was too large to keep."""
        return packed_claim(self.claims, path)

    def for_another_replica(self) -> "Principal":
        """For a forwarded call. It keeps the claims, and the groups, by which limits are chosen."""
        return msgspec.structs.replace(self, scopes=frozenset(), expires=0)

    def without_rights(self) -> "Principal":
        """Returns a copy with no scopes or groups, for state that leaves this process."""
        return msgspec.structs.replace(self, scopes=frozenset(), groups=None, claims="", expires=0)
