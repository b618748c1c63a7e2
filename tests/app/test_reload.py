import asyncio
import signal

import psutil

from tests.support.calls import LONG, pid_of
from tests.support.waiting import eventually


async def test_policies_limits_and_backends_change_with_no_call_dropped(backend, start, era):
    kept, changed, added = [await backend(prefix=prefix) for prefix in ("", "changed_", "added_")]
    gateway = await start({"kept": kept, "changed": changed})
    client = await gateway.client(era)
    stream, kept_pid = await client.listen(), await pid_of(client)
    old_pid = (await client.call("changed_whoami")).value["pid"]
    running = await client.begin(
        "tools/call", LONG | {"name": "changed_sleep", "arguments": {"seconds": 2, "steps": 1}}
    )

    def change():
        gateway.config["backends"] |= {"added": added.config, "changed": changed.config | {"env": {"A": "1"}}}
        gateway.config["limits"] = {"request_size": "2KiB"}
        gateway.write_policy("added", {"tools": {"echo": "allow"}})
        gateway.write_policy("kept", {"tools": {"whoami": "allow"}})
        gateway.write_config()

    async def keep_calling():
        while not running.ended:
            assert (await client.call("changed_echo")).value == {}
            await asyncio.sleep(0.02)

    await asyncio.gather(gateway.reloading(change), keep_calling())
    assert running.text == "done"
    assert [name for name in await client.names() if not name.startswith("changed_")] == [
        "whoami",
        "added_echo",
    ]
    assert (await client.call("added_echo", {"a": "x" * 3000})).status == 413
    assert await pid_of(client) == kept_pid
    assert (await client.call("changed_whoami")).value["env"]["A"] == "1"
    await eventually(lambda: not psutil.pid_exists(old_pid))
    assert stream.params("notifications/tools/list_changed")


async def test_a_bad_file_leaves_the_last_good_version_in_force(backend, start):
    gateway = await start({"b": await backend()}, {"b": {"tools": {"echo": "allow"}}})
    client = await gateway.client()
    await gateway.reloading(lambda: gateway.write_policy("b", "backend: b\ntool:\n  '*': allow\n"), "failed")
    await gateway.logged("b.yaml:2: unknown key 'tool'; did you mean 'tools'?")
    assert await client.names() == ["echo"]
    assert await gateway.metric("mcp_gateway_reload_failed") == 1
    await gateway.reloading(lambda: gateway.write_policy("b", {"tools": {"big": "allow"}}))
    assert await client.names() == ["big"]
    assert await gateway.metric("mcp_gateway_reload_failed") == 0


async def test_sighup_rereads_secrets_and_a_swapped_mount_is_seen(backend, start, tmp_path):
    (tmp_path / "value").write_text("one\n")
    gateway = await start({"b": await backend(env={"VALUE": f"${{file:{tmp_path}/value}}"})})
    client, folder = await gateway.client(), gateway.folder / "policies"
    (tmp_path / "value").write_text("two\n")
    await gateway.reloading(lambda: gateway.process.send_signal(signal.SIGHUP))
    assert (await client.call("whoami")).value["env"]["VALUE"] == "two"

    def mount(tool):
        """As the kubelet does it."""
        (folder / f"..{tool}").mkdir()
        (folder / f"..{tool}" / "b.yaml").write_text(f"backend: b\ntools: {{{tool}: allow}}\n")
        (folder / "..data_tmp").symlink_to(f"..{tool}")
        (folder / "..data_tmp").replace(folder / "..data")
        if not (folder / "b.yaml").is_symlink():
            (folder / "b.yaml").unlink()
            (folder / "b.yaml").symlink_to("..data/b.yaml")

    for tool in ("echo", "fail"):
        await gateway.reloading(lambda tool=tool: mount(tool))
        assert await client.names() == [tool]


async def test_sigterm_lets_calls_finish_closes_streams_and_ends_children(backend, start):
    gateway = await start({"b": await backend("legacy")}, server={"drain": "3s", "lame_duck": "1s"})
    modern, legacy = await gateway.client(), await gateway.client("legacy")
    streams = [await modern.listen(), await legacy.listen()]
    endless = await modern.begin("tools/call", LONG)
    brief = await legacy.begin("tools/call", LONG | {"arguments": {"seconds": 1.5, "steps": 1}})
    children = gateway.descendants()
    gateway.process.terminate()

    async def unready():
        return (await gateway.get(gateway.admin + "/readyz"))[0] == 503

    await eventually(unready)
    assert (await modern.call("echo")).value == {}
    assert await asyncio.to_thread(gateway.process.wait, 30) == 0
    assert (await brief).text == "done"
    assert "stopping" in (await endless).failure
    assert (await streams[0]).result["resultType"] == "complete"
    assert streams[1].ended
    await eventually(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


async def test_a_changed_prefix_routes_calls_at_once(backend, start):
    gateway = await start({"a": await backend(prefix="a_"), "b": await backend(prefix="b_")})
    client = await gateway.client()
    await client.call("a_echo")
    assert (await gateway.audited(tool="a_echo"))["backend"] == "a"
    gateway.config["backends"]["a"]["prefix"], gateway.config["backends"]["b"]["prefix"] = "b_", "a_"
    await gateway.reloading(gateway.write_config)
    await client.call("a_echo")
    assert (await gateway.audited(tool="a_echo", backend="b"))["outcome"] == "ok"
