"""A call as it is shown to those who confirm or approve it."""

import json
from typing import NamedTuple

from msgspec import Raw

from gateway.pipeline.approvals.wording import made_visible
from gateway.pipeline.params import arguments_in
from gateway.pipeline.steps.step import ProposedCall
from gateway.protocol.errors import Failure
from gateway.protocol.messages import Json, as_text, canonical

MAX_SHOWN = 64 * 2**10
"""Characters of arguments. Nobody can agree to a part of a call, so a larger one is refused."""
_MAX_CHARACTER_SIZE = 4


class ShownCall(NamedTuple):
    """In each text, the characters that would hide or reorder others are spelt out."""

    backend: str
    quoted_name: str
    arguments: str
    """Those that the backend will get, with the secrets of `set` masked."""
    reasons: tuple[str, ...]
    """Each is one line, since it may hold a backend's own name for a tool."""
    canonical_arguments: bytes
    """The same with no mask, in the form that is hashed."""
    is_rewritten: bool
    """Whether they differ from those that the client gave."""

    @classmethod
    def of(cls, call: ProposedCall, backend: str, name: str, given: object) -> "ShownCall":
        """A job for `workers.run_if_slow`. Raises Failure if the arguments are too large to show."""
        if isinstance(call.arguments, Raw) and len(call.arguments) > MAX_SHOWN * _MAX_CHARACTER_SIZE:
            raise _too_large()  # This spares parsing them.
        checked = call.parsed_arguments()
        arguments = as_text(call.decision.as_shown(checked), indent=2)
        if len(arguments) <= MAX_SHOWN:
            arguments = made_visible(arguments)
        if len(arguments) > MAX_SHOWN:
            raise _too_large()
        reasons = (" ".join(each.reason.split()) for each in call.confirmations)
        canonical_arguments = canonical(checked)
        return cls(
            backend,
            made_visible(json.dumps(name, ensure_ascii=False)),
            arguments,
            tuple(made_visible(reason) for reason in reasons if reason),
            canonical_arguments,
            is_rewritten=canonical_arguments != canonical(arguments_in(given)),
        )

    @property
    def paragraphs_of_reasons(self) -> str:
        return "".join(f"{reason}\n\n" for reason in self.reasons)

    def as_form(self) -> Json:
        """The question that the user answers in their client."""
        message = (
            f"Allow this call of {self.quoted_name} on {self.backend}?\n\n"
            f"{self.paragraphs_of_reasons}Arguments:\n{self.arguments}"
        )
        schema = {"type": "object", "properties": {}}
        return _elicitation({"mode": "form", "message": message, "requestedSchema": schema})

    def as_link(self, url: str) -> Json:
        """The question that only opens the page. Accepting it confirms nothing."""
        message = f"Open this link to confirm the call of {self.quoted_name} on {self.backend}."
        return _elicitation({"mode": "url", "url": url, "message": message})


def _elicitation(params: Json) -> Json:
    return {"method": "elicitation/create", "params": params}


def _too_large() -> Failure:
    message = (
        f"This call needs approval, and arguments over {MAX_SHOWN} characters cannot be shown. It was not "
        "made. Make it with smaller arguments."
    )
    return Failure("unconfirmed", message)
