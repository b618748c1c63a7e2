"""A real gateway, with a record of what was asked of it and a model of what it may do."""

import asyncio
import contextlib
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field

import aiohttp
import jwt
import psutil

from tests.support.backends import Scripted
from tests.support.calls import FORM, YES
from tests.support.clients import EVERYTHING, LegacyClient, ModernClient
from tests.support.cluster import Cluster
from tests.support.gateway import Gateway
from tests.support.redis import RedisServer
from tests.support.waiting import eventually

USERS = ("alice", "bob")
ERAS = ("modern", "legacy")
GRANTS = {
    "allow": "allow",
    "deny": "deny",
    "alice": {"users": ["alice"]},
    "staging": {"confirm": True, "arguments": {"target": {"set": "staging"}}},
    "production": {"confirm": True, "arguments": {"target": {"set": "production"}}},
}


@dataclass
class Call:
    """One call of `jot`, which may take several HTTP requests."""

    mark: str
    user: str
    backend: str
    task: asyncio.Task = None
    approved_targets: set = field(default_factory=set)
    was_allowed: bool = False
    """By the model, when the call was last started or resumed."""
    acknowledged: bool = False


@dataclass
class Sent:
    """One HTTP request. Each has a token of its own, whose id finds its audit line."""

    call: Call | None
    answer: object = None
    killed: bool = False
    """Whether a gateway was killed before its line was written."""


class Scenario:
    def __init__(self, folder, replicated):
        self.folder, self.replicated = folder, replicated
        self.redis = self.gateway = None
        self.grants = dict.fromkeys(ERAS, "allow")
        self.revoked = set()
        self.calls, self.requests, self.questions = {}, {}, []
        self.seen = dict.fromkeys(ERAS, 0)
        self.numbers = itertools.count()

    async def start(self):
        self.servers = {}
        for era in ERAS:
            settings = {"prefix": f"{era}_", "env": {"DATA": "{data}"}, "start_timeout": "10s"}
            self.servers[era] = Scripted(self.folder / era, era, "stdio", {}, (), settings)
        policies = {era: {"tools": {"jot": "allow"}} for era in ERAS}
        if self.replicated:
            self.redis = await RedisServer(self.folder / "redis").start()
            self.gateway = Cluster(self.folder / "gateway", self.servers, policies, redis=self.redis.url)
        else:
            self.gateway = Gateway(self.folder / "gateway", self.servers, policies)
        await self.gateway.start()
        self.replicas = getattr(self.gateway, "replicas", [self.gateway])

    async def close(self):
        for call in self.calls.values():
            call.task.cancel()
        await asyncio.gather(*(call.task for call in self.calls.values()), return_exceptions=True)
        if self.gateway:
            await self.gateway.close()
        if self.redis:
            self.redis.kill()

    def allows(self, call):
        grant = self.grants[call.backend]
        return (
            call.user not in self.revoked and grant != "deny" and (grant != "alice" or call.user == "alice")
        )

    def _client(self, era, call, first_replica):
        scenario = self

        class Recording(ModernClient if era == "modern" else LegacyClient):
            async def send(self, body=None, *more, **options):
                self.token = scenario.gateway.token(call.user)
                token_id = jwt.decode(self.token, options={"verify_signature": False})["jti"]
                sent = scenario.requests[token_id] = Sent(
                    call if body.get("method") == "tools/call" else None
                )
                sent.answer = await super().send(body, *more, **options)
                return sent.answer

            async def on_request(self, message):
                with contextlib.suppress(aiohttp.ClientError):
                    await super().on_request(message)

        if era == "modern":
            Recording.on_request = None
        urls = itertools.islice(itertools.cycle(each.url for each in self.replicas), first_replica, None)
        self.gateway.clients.append(client := Recording(self.gateway.http, urls, "", EVERYTHING, None))

        async def wait_for_the_user(question):
            self.questions.append((call, question, answer := asyncio.Future()))
            return await answer

        client.answerer = wait_for_the_user
        return client

    async def call(self, user, era, backend, replica, kind):
        """`kind` is quick, slow (it is left running) or asking."""
        call = Call(f"mark{next(self.numbers)}", user, backend)
        call.was_allowed, self.calls[call.mark] = self.allows(call), call
        arguments = {"quick": {}, "slow": {"seconds": 0.7}, "asking": {"question": FORM}}[kind]
        client = self._client(era, call, replica)

        async def run():
            with contextlib.suppress(aiohttp.ClientError):
                if era == "legacy" and user not in self.revoked:
                    await client.connect()
                answer = await client.call(f"{backend}_jot", {"mark": call.mark} | arguments)
                call.acknowledged = is_acknowledgement(answer, call)

        call.task = asyncio.create_task(run())
        await self._settle(call)
        if kind == "quick" and call.task.done() and not call.was_allowed:
            assert not call.acknowledged

    async def _settle(self, call, or_else=lambda: False):
        """Until the call has ended, waits for the user, or is a slow one that has reached its backend."""
        asked = len(self.questions)

        def is_running():
            reached = (
                message["params"]["arguments"] for message in self.servers[call.backend].seen("tools/call")
            )
            return any(each["mark"] == call.mark and "seconds" in each for each in reached)

        await eventually(
            lambda: call.task.done() or len(self.questions) > asked or is_running() or or_else(), 60
        )

    async def answer(self, number, accept):
        call, question, answer = self.questions.pop(number % len(self.questions))
        if accept and (target := re.search(r'"target": "(\w+)"', question["params"]["message"])):
            call.approved_targets.add(target[1])
        if not call.task.done():
            call.was_allowed = self.allows(call)
        answers_before = self._answers_to_legacy_backend()
        if not answer.done():
            answer.set_result(YES if accept else {"action": "decline"})

        def waits_for_another_answer():
            return self._answers_to_legacy_backend() > answers_before and self._may_be_asked_elsewhere(call)

        await self._settle(call, or_else=waits_for_another_answer)

    def _answers_to_legacy_backend(self):
        return len(self.servers["legacy"].seen(None))

    def _may_be_asked_elsewhere(self, call):
        """Over stdio, a legacy backend's question may be shown under another of the user's running calls."""
        written = self._written_marks()
        return call.backend == "legacy" and any(
            (other.user, other.backend) == (call.user, "legacy") and other.mark not in written
            for other, _, _ in self.questions
        )

    async def change_policy(self, backend, grant):
        if grant != self.grants[backend]:
            policy = {"tools": {"jot": GRANTS[grant]}}
            await self.gateway.reloading(lambda: self.gateway.write_policy(backend, policy))
            self.grants[backend] = grant

    async def change_backend(self, backend, key):
        """A change of `env` replaces the children; the others do not."""
        number, entry = next(self.numbers), self.gateway.config["backends"][backend]
        entry[key] = {"env": entry["env"] | {"N": str(number)}, "idle": f"{600 + number}s"}.get(
            key, 50 + number
        )
        await self.gateway.reloading(self.gateway.write_config)

    async def toggle_revocation(self, user):
        options = ["--undo"] if user in self.revoked else ["--force"]
        done = await asyncio.to_thread(
            self.gateway.run, "revoke", "--tenant", "acme", "--user", user, *options
        )
        assert done.returncode == 0, done.stderr
        self.revoked ^= {user}
        await self.gateway.reaches("mcp_gateway_revocations", len(self.revoked) * len(self.replicas))

    def kill_child(self, number):
        descendants = [each for replica in self.replicas for each in replica.descendants()]
        started = {entry["pid"] for server in self.servers.values() for entry in server.events("started")}
        if children := [each for each in descendants if each.pid in started]:
            with contextlib.suppress(psutil.Error):
                children[number % len(children)].kill()

    async def kill_gateway(self, number):
        replica = self.replicas[number % len(self.replicas)]
        replica.process.kill()
        await asyncio.to_thread(replica.process.wait)
        lines = self._lines()
        for token_id, sent in self.requests.items():
            sent.killed |= token_id not in lines
        await replica.start()

    def _lines(self):
        lines = defaultdict(list)
        for line in self.gateway.audit_lines():
            if line["method"].startswith("admin/"):
                continue
            # A revoked token is named in the detail alone.
            lines[line["token_id"] or re.search(r"token '(\w+)'", line["detail"])[1]].append(line)
        return lines

    def check_no_denied_call_reached_a_backend(self):
        for name, server in self.servers.items():
            arrived = server.seen("tools/call")
            for message in arrived[self.seen[name] :]:
                arguments = message["params"]["arguments"]
                call = self.calls[arguments["mark"]]
                assert call.was_allowed, call
                # The policy sets a target exactly when it demands confirmation.
                assert "target" not in arguments or arguments["target"] in call.approved_targets, call
            self.seen[name] = len(arrived)
        assert [call for call in self.calls.values() if call.acknowledged and not call.was_allowed] == []

    async def check_every_request_has_one_true_line(self):
        ended = [
            key
            for key, sent in self.requests.items()
            if sent.answer and sent.answer.ended and not sent.killed
        ]
        await eventually(lambda: self._lines().keys() >= set(ended))
        lines = self._lines()
        assert lines.keys() <= self.requests.keys()
        assert [found for found in lines.values() if len(found) > 1] == []
        for token_id in ended:
            sent, [line] = self.requests[token_id], lines[token_id]
            assert line["status"] == sent.answer.status, line
            assert line["outcome"] not in ("internal", "interrupted"), line
            if sent.call:
                assert (line["outcome"] == "ok") == is_acknowledgement(sent.answer, sent.call), line
        for server in self.servers.values():
            for mark in {message["params"]["arguments"]["mark"] for message in server.seen("tools/call")}:
                own = [key for key, sent in self.requests.items() if sent.call is self.calls[mark]]
                if self.calls[mark].task.done():
                    await eventually(
                        lambda own=own: any(line["decision"] == "allow" for line in self._of(own))
                    )

    def _of(self, token_ids):
        lines = self._lines()
        return [line for token_id in token_ids for line in lines.get(token_id, ())]

    def _written_marks(self):
        files = (self.gateway.folder / "data" / "instances").rglob("notes")
        return [mark for file in files for mark in file.read_text().split()]

    def check_no_acknowledged_write_is_missing(self):
        marks = self._written_marks()
        assert len(marks) == len(set(marks)), "a call ran twice"
        assert [call for call in self.calls.values() if call.acknowledged and call.mark not in marks] == []

    async def check(self):
        for call in self.calls.values():
            if call.task.done():
                call.task.result()
        self.check_no_denied_call_reached_a_backend()
        await self.check_every_request_has_one_true_line()
        self.check_no_acknowledged_write_is_missing()


def is_acknowledgement(answer, call):
    result = answer.messages[-1].get("result", {}) if answer.messages else {}
    return {"type": "text", "text": call.mark} in result.get("content", ())
