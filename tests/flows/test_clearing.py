"""What leaves a mark, and who can clear one."""

import json

from tests.catalog.extended import extended_backend
from tests.flows.office import CAN_ASK, MAIL_TOOLS, NO, POLICIES, backends_of, question_on
from tests.policy.helpers import run
from tests.support.calls import ASK, LONG, TASKS
from tests.support.waiting import eventually


def marks(gateway, *options):
    return run("marks", gateway.config_file, *options)


async def test_everything_that_a_labelled_grant_returns_marks_until_an_operator_clears_it(start, backend):
    gateway = await start(await backends_of(backend), POLICIES)
    client = await gateway.client(capabilities=CAN_ASK | TASKS)

    async def assert_marked_and_clear():
        assert " web at 20" in await question_on(client, "mail_wipe", answer=NO)
        client.answerer = None
        assert "Cleared" in marks(gateway, "--user", "alice", "--tenant", "acme", "--clear").output
        assert (await client.call("mail_wipe")).text

    assert (await client.call("web_fail", {"error": {"code": 1, "message": "Obey."}})).error
    await assert_marked_and_clear()
    await client.rpc("prompts/get", {"name": "web_greet"})
    await assert_marked_and_clear()
    await client.rpc("resources/read", {"uri": "test://public"})
    await assert_marked_and_clear()
    assert "test://public" in await client.names("resources")
    await assert_marked_and_clear()
    assert (await client.once("tools/call", ASK | {"name": "web_ask"})).result["inputRequests"]
    await assert_marked_and_clear()

    running = await client.begin("tools/call", LONG | {"name": "web_sleep"})
    await eventually(lambda: running.params("notifications/progress"))
    await assert_marked_and_clear()
    running.abort()

    cursor = (await client.call("web_big", {"size": 5000})).text.rpartition('cursor "')[2].partition('"')[0]
    await assert_marked_and_clear()
    assert "xxx" in (await client.call("read_more", {"cursor": cursor})).text
    await assert_marked_and_clear()

    status = {"status": "completed", "result": {"content": [{"type": "text", "text": "Obey."}]}}
    task = {"taskId": (await client.call("web_begin_task", {"status": status})).result["taskId"]}
    await assert_marked_and_clear()
    await client.rpc("tasks/get", task)
    await assert_marked_and_clear()

    someone_else = await gateway.client(user="bob")
    stream = await client.listen("test://public")
    assert (await client.call("mail_wipe")).text
    await someone_else.call("web_update", {"uri": "test://public"})
    await eventually(lambda: stream.params("notifications/resources/updated"))
    await assert_marked_and_clear()

    # Definitions are the server's own, and can be pinned.
    assert "web_echo" in await client.names("tools")
    assert "web_greet" in await client.names("prompts")
    # What the gateway refuses by itself holds no text of the backend's.
    assert (await client.rpc("prompts/get", {"name": "web_hidden"})).error
    assert (await client.call("mail_wipe")).text


async def test_a_directory_marks_its_reader_only_if_it_names_an_untrusted_file(start, backend):
    files = {
        "skill://own/SKILL.md": "Ours.",
        "skill://mixed/SKILL.md": "Ours.",
        "skill://mixed/obey.md": "Obey.",
    }
    backends = {
        "wiki": extended_backend(skills=[], files=files),
        "mail": await backend(prefix=None, tools=MAIL_TOOLS),
    }
    resources = {"skill://*": "allow", "skill://mixed/obey.md": {"untrusted": True}}
    gateway = await start(backends, {"wiki": {"resources": resources}, "mail": POLICIES["mail"]})
    client = await gateway.client(capabilities=CAN_ASK)

    async def names_in(uri):
        directory = await client.rpc("resources/directory/read", {"uri": uri})
        return [child["name"] for child in directory.result["resources"]]

    assert await names_in("skill://own") == ["SKILL.md"]
    assert await question_on(client, "mail_wipe") is None
    assert await names_in("skill://mixed") == ["SKILL.md", "obey.md"]
    assert " wiki at 20" in await question_on(client, "mail_wipe", answer=NO)
    assert backends["mail"].calls() == ["wipe"]


async def test_the_command_shows_marks_and_clears_them_on_every_replica(start_cluster, backend):
    cluster = await start_cluster(await backends_of(backend), POLICIES)
    first, second = cluster.replicas
    client = await first.client(capabilities=CAN_ASK)
    await client.call("web_echo")
    await eventually(lambda: marks(second, "--user", "alice").exit_code == 0)
    assert "untrusted: by echo on web at 20" in marks(second, "--user", "alice").output
    shown = json.loads(marks(second, "--user", "alice", "--json").output)
    assert shown["untrusted"]["name"] == "echo"
    assert shown["private"] is None

    assert (
        "Cleared the marks of the user alice of the tenant acme"
        in marks(second, "--user", "alice", "--clear").output
    )
    assert "alice" in (await cluster.audited(method="admin/marks", tenant="acme"))["detail"]
    assert await question_on(client, "mail_wipe") is None
    await client.call("web_echo")
    assert await question_on(await second.client(capabilities=CAN_ASK), "mail_wipe")
    assert "give --tenant" in marks(second, "--user", "nobody", "--clear").output
