"""What cannot be run without an engine, a cluster or systemd is put through its own validator."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.deploy.image import substitute
from tests.deploy.stack import PROFILES, compose_config, mounts
from tests.support.gateway import COMMAND, ROOT

DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def services():
    return compose_config(*PROFILES)["services"]


def published(services):
    def shown(port):
        if isinstance(port, str):
            return port.rpartition(":")[0]
        return f"{port['host_ip']}:{port['published']}"

    return {name: [*map(shown, service["ports"])] for name, service in services.items() if "ports" in service}


def test_by_default_only_the_gateway_is_published_and_on_loopback():
    services = {name: each for name, each in compose_config()["services"].items() if "profiles" not in each}
    assert services.keys() == {"setup", "gateway", "redis", "prometheus"}
    assert published(services) == {"gateway": ["127.0.0.1:8080"]}


def test_only_caddy_can_leave_loopback(services):
    local = {"gateway": ["127.0.0.1:8080"], "keycloak": ["127.0.0.1:8081"], "grafana": ["127.0.0.1:3000"]}
    assert published(services) == local | {"caddy": ["127.0.0.1:80", "127.0.0.1:443"]}
    public = compose_config(*PROFILES, PUBLIC_ORIGIN="https://mcp.example.com", PUBLISH_ON="0.0.0.0")[
        "services"
    ]
    assert published(public) == local | {"caddy": ["0.0.0.0:80", "0.0.0.0:443"]}
    assert public["keycloak"]["environment"]["GATEWAY_URL"] == "https://mcp.example.com/mcp"


def test_containers_are_read_only_with_no_capabilities_and_only_their_own_secrets(services):
    readers = {}
    for name, service in services.items():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert service["security_opt"] == ["no-new-privileges:true"]
        assert service.get("cap_add") == (["NET_BIND_SERVICE"] if name == "caddy" else None)
        for source, _, writable in mounts(service):
            if source.startswith("/"):
                assert Path(source).exists() and not writable
            elif source.endswith("-secrets") and name != "setup":
                assert not writable and "setup" in service["depends_on"]
                readers.setdefault(source.removesuffix("-secrets"), set()).add(name)
    replicas = {"gateway", "gateway-2"}
    assert readers == {
        "gateway": replicas,
        "redis": replicas | {"redis"},
        "keycloak": {"keycloak"},
        "grafana": {"grafana"},
    }


def test_every_service_logs_with_a_driver_that_podman_has_too(services):
    assert {service["logging"]["driver"] for service in services.values()} == {"json-file"}


def test_grafana_does_not_update_its_plugins_on_a_read_only_root(services):
    assert services["grafana"]["environment"]["GF_PLUGINS_PREINSTALL_AUTO_UPDATE"] == "false"


@pytest.mark.parametrize(
    ("origin", "address", "message"),
    [
        ("", "0.0.0.0", "PUBLISH_ON needs PUBLIC_ORIGIN"),
        ("mcp.example.com", "0.0.0.0", "must be like https://"),
        ("https://mcp.example.com/", "127.0.0.1", "final slash"),
    ],
)
def test_setup_names_a_mistake_in_the_variables(tmp_path, origin, address, message):
    script = substitute((DEPLOY / "compose" / "setup.sh").read_text(), {"/run/secrets": tmp_path})
    env = os.environ | {"PUBLIC_ORIGIN": origin, "PUBLISH_ON": address}
    ended = subprocess.run(["sh", "-c", script], env=env, capture_output=True, text=True)
    assert ended.returncode == 1 and message in ended.stderr


@pytest.mark.parametrize("file", [ROOT / "Dockerfile", DEPLOY / "keycloak" / "Dockerfile"])
def test_dockerfiles_pass_the_linter(file):
    linter = ROOT / "tests" / "node" / "node_modules" / ".bin" / "dockerfile-utils"
    ended = subprocess.run([linter, "lint", file], capture_output=True, text=True)
    assert ended.returncode == 0
    assert ended.stdout == ""


def test_the_systemd_unit_is_valid_and_tight(tmp_path):
    unit = tmp_path / "mcp-gateway.service"
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/mcp-gateway/bin/mcp-gateway", COMMAND))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0 and unit.name not in verdict.stderr, verdict.stderr
    review = subprocess.run(
        ["systemd-analyze", "security", "--offline=true", unit], stdout=subprocess.PIPE, text=True
    )
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", review.stdout)[1]) < 2
