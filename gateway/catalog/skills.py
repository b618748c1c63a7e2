"""A skill's entry as one caller gets it. Every digest in it is true of what that caller can read."""

from gateway.catalog.catalog import BackendCatalog
from gateway.catalog.items import Item, report_withheld
from gateway.catalog.view import View
from gateway.protocol.messages import Json
from gateway.protocol.skills import DYNAMIC, files_of
from gateway.workers.pacing import paced
from gateway.workers.pool import workers


async def served_skill(view: View, catalog: BackendCatalog, skill: Item) -> Json | None:
    """None if the caller may not see the skill. Files that they may not read are left out of it."""
    decision = view.decide_uri(catalog.name, skill.name)
    if not (decision.listed and view.shows_skill(catalog.name, skill)):
        return None
    files, decisions = [], [decision]
    async for file in paced(view.caller, files_of(skill.listed)):
        file_decision = view.decide_uri(catalog.name, file["uri"])
        if file_decision.listed:
            files.append(file)
            decisions.append(file_decision)
    if any(each.labels.untrusted for each in decisions):
        why = "a skill is instructions, and the policy says `untrusted` of this one's files"
        report_withheld(catalog.name, skill.name, "untrusted", why)
        return None
    catalog.note_skill_files([skill.name, *(file["uri"] for file in files)])
    if any(each.grant.redact for each in decisions):
        # What redaction will leave of a file is not known until the file is read.
        redactor = catalog.backend.secrets.redactor(view.caller, {}, decision.grant.redact)
        return skill.listed | {
            "frontmatter": await workers.run_if_slow(view.caller, redactor.data, skill.listed["frontmatter"]),
            "resources": DYNAMIC,
        }
    if skill.listed["resources"] == DYNAMIC:
        return skill.listed
    return skill.listed | {"resources": files}
