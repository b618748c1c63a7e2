"""The state of the whole gateway: its replicas, the files that they have in force, and the backends."""

import os
import socket
import time
from collections.abc import Callable
from typing import get_args

import msgspec

from gateway import __version__
from gateway.cluster.questions import Replicas
from gateway.ops.health import Health
from gateway.ops.loaded_files import CONFIG, LoadedFiles, differing
from gateway.ops.operator import Operator
from gateway.ops.reports import BackendStatus, HealthState, ReplicaStatus, Status, StatusRequest
from gateway.ops.subjects import is_in_use, is_offered_to, subject_of, visible_backends
from gateway.policy.disabled import Switch
from gateway.policy.live_config import LiveConfig
from gateway.policy.review import known_tenants

PROBE_SECONDS = 2


class _Question(msgspec.Struct, frozen=True):
    """What each replica is asked."""

    probe: bool
    tenant: str | None


class _Answer(msgspec.Struct, frozen=True):
    """What one replica sees."""

    replica: ReplicaStatus
    backends: list[BackendStatus]


class StatusReader:
    """Asks every replica, and merges what they see."""

    def __init__(
        self,
        config: LiveConfig,
        health: Health,
        files: LoadedFiles,
        replicas: Replicas,
        is_ready: Callable[[], bool],
    ) -> None:
        self._config = config
        self._health = health
        self._files = files
        self._name = replicas.own_name
        self._is_ready = is_ready
        self._started = time.time()
        self._ask = replicas.define("status", _Question, _Answer, self._answer_here)

    async def read(self, operator: Operator, request: StatusRequest) -> Status:
        tenant = operator.tenant
        answers, warnings = await self._ask(_Question(request.probe, tenant))
        by_name: dict[str, list[BackendStatus]] = {}
        for answer in answers:
            for backend in answer.backends:
                by_name.setdefault(backend.name, []).append(backend)
        backends = [_merged(seen) for seen in by_name.values()]
        replicas = []
        if tenant is None:
            expected = answers[0].replica.files if request.files is None else request.files
            replicas = [self._compared(answer.replica, expected) for answer in answers]
        switches = self._switches_shown_to(tenant)
        warnings = [*warnings, *self._unusable_backends(tenant)]
        well = (
            not warnings
            and all(backend.state not in ("failing", "erroring") for backend in backends)
            and all(each.ready and not each.problems and not each.differing_files for each in replicas)
        )
        return Status(well=well, replicas=replicas, backends=backends, disabled=switches, warnings=warnings)

    def _unusable_backends(self, tenant: str | None) -> list[str]:
        """Returns warnings. A backend can answer every probe, while its policy lets no real caller use it."""
        settings, policies = self._config.settings, self._config.policies
        offered = [name for name in settings.backends if is_in_use(policies, name, tenant)]
        if settings.backends and not offered:
            whom = "anyone" if tenant is None else "your tenant"
            return [f"No policy allows anything to {whom}, so every call is refused."]
        tenants = known_tenants(settings)
        if tenant is not None or tenants is None:
            return []
        return [
            f"The policy of {name} allows nothing to any tenant that an issuer has. Run `mcp-gateway check`."
            for name in offered
            if not any(is_in_use(policies, name, each) for each in tenants)
        ]

    def _switches_shown_to(self, tenant: str | None) -> list[Switch]:
        switches = self._config.disabled.switches if self._config.disabled else []
        if tenant is None:
            return switches
        settings, policies = self._config.settings, self._config.policies
        visible, shown = visible_backends(settings, policies, tenant), []
        for switch in switches:
            if switch.tenant == tenant:
                shown.append(switch if switch.by_tenant else msgspec.structs.replace(switch, by=""))
            elif switch.tenant is None and switch.backend in visible:
                tool = switch.tool and subject_of(settings, policies, switch.backend, "tools", switch.tool)
                if not tool or is_offered_to(tool.entry, tenant):
                    # Whoever has switched it off for all may belong to another tenant.
                    shown.append(msgspec.structs.replace(switch, by=""))
        return shown

    def _compared(self, replica: ReplicaStatus, expected: dict[str, str]) -> ReplicaStatus:
        names = differing(replica.files, expected)
        if replica.name != self._name:  # Each replica may have a config of its own, as for its ports.
            names = [name for name in names if name != CONFIG]
        shown = [os.path.basename(replica.config_file) if name == CONFIG else name for name in names]
        return msgspec.structs.replace(replica, differing_files=shown)

    async def _answer_here(self, question: _Question) -> _Answer:
        if question.probe:
            await self._health.probe_now(PROBE_SECONDS)
        settings = self._config.settings
        replica = ReplicaStatus(
            name=self._name,
            host=socket.gethostname(),
            pid=os.getpid(),
            version=__version__,
            started=self._started,
            ready=self._is_ready(),
            config_file=str(settings.file),
            loaded=self._files.time,
            files=self._files.digests,
            problems=self._files.problems,
        )
        names = visible_backends(settings, self._config.policies, question.tenant)
        return _Answer(replica, [self._health.status_of(name, question.tenant) for name in names])


def _merged(seen: list[BackendStatus]) -> BackendStatus:
    """`HealthState` lists the worst first."""
    worst = min(seen, key=lambda each: get_args(HealthState).index(each.state))
    described = next((each for each in seen if each.era), worst)
    failed = worst if worst.last_error else max(seen, key=lambda each: each.last_error_time or 0)
    return msgspec.structs.replace(
        worst,
        server=described.server,
        version=described.version,
        era=described.era,
        instances=sum(each.instances for each in seen),
        last_error=failed.last_error,
        last_error_time=failed.last_error_time,
        refused_connections=sorted({text for each in seen for text in each.refused_connections}),
    )
