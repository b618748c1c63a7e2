"""A backend's `sandbox` section."""

from gateway.config.reader import Section
from gateway.config.template import Template


class SandboxSettings(Section, frozen=True, kw_only=True):
    read: tuple[Template, ...] = ()
    write: tuple[Template, ...] = ()
