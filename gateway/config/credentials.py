"""A backend's `auth` section."""

from typing import ClassVar, TypeAlias

from gateway.config.reader import Section


class Assertion(Section, frozen=True, kw_only=True, tag_field="type", tag="assertion"):
    per_user: ClassVar[bool] = True
    """Whether the backend can tell users apart by this credential."""


BackendAuth: TypeAlias = Assertion
