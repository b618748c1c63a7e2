"""A backend's `sandbox` section."""

from gateway.config.destinations import ANYWHERE, NOWHERE, PUBLIC, Destination
from gateway.config.reader import KeyProblem, Section
from gateway.config.template import Template
from gateway.config.units import Count, Size

MIN_MEMORY = 16 * 2**20


class SandboxSettings(Section, frozen=True, kw_only=True):
    """What a backend's child process may touch."""

    read: tuple[Template, ...] = ()
    """Further files and folders that the child may read."""
    write: tuple[Template, ...] = ()
    """Further files and folders that the child may write."""
    network: Destination | tuple[Destination, ...] = PUBLIC
    """Where the child may connect: public, true, false, or a list of hosts, address ranges and ports."""
    memory: Size | None = None
    """The most memory that one instance may use, such as 512MiB."""
    processes: Count | None = None
    """The most processes that one instance may run."""

    def __post_init__(self) -> None:
        if isinstance(self.network, tuple) and (ANYWHERE in self.network or NOWHERE in self.network):
            raise KeyProblem(
                "network", "true and false cannot be items of a list; write either alone, or list hosts"
            )
        if self.memory and self.memory < MIN_MEMORY:
            raise KeyProblem("memory", "is too little for any server; give a unit, such as 512MiB")
        for key in ("read", "write"):
            if not all(template.parts for template in getattr(self, key)):
                raise KeyProblem(key, "holds an empty path; remove it, or set the variable that it names")

    @property
    def destinations(self) -> tuple[Destination, ...]:
        """`network` as a list, which is empty for `false`."""
        if isinstance(self.network, tuple):
            return self.network
        return () if self.network == NOWHERE else (self.network,)
