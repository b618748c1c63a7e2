"""The Helm chart, and the manifests that are generated from it. No cluster runs them."""

import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from gateway.config.settings import load_settings
from gateway.policy.policies import Policies
from tests.deploy.image import substitute
from tests.support.gateway import ROOT

CHART, MANIFESTS = ROOT / "deploy" / "helm", ROOT / "deploy" / "kubernetes"
REQUIRED = {"url": "https://mcp.acme.example/mcp", "image": "registry.example.com/mcp-gateway:1"}
EVERY_OPTION = {
    "config": "issuers: [{issuer: local}]\n"
    "tenants: {acme: {groups: {zebras: {}, ants: {}}}}\n"
    "backends:\n  crm: {url: 'https://crm.example.com/{tenant}'}\n",
    "policies": {"crm.yaml": "backend: crm\ntools: {lookup: allow}\n"},
    "server": {"trusted_proxies": ["10.0.0.0/8"], "connections": 2_000_000},
    "secretName": "mine",
    "tls": {"secretName": "pod-tls"},
    "env": [{"name": "HTTPS_PROXY", "value": "http://proxy:3128"}],
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "tools"},
    "tolerations": [{"key": "tools", "operator": "Exists"}],
    "service": {"type": "LoadBalancer", "annotations": {"example.com/internal": "true"}},
    "ingress": {"className": "traefik", "annotations": {"example.com/timeout": "900"}},
    "persistence": {"storageClass": "shared", "changeOwner": True},
    "redis": {"url": "rediss://:${file:/run/secrets/gateway/redis-password}@cache.example.com:6380"},
}
NOTHING_OPTIONAL = {key: {"enabled": False} for key in ("ingress", "networkPolicy", "persistence")}


def helm(tmp_path, values, *command):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    arguments = [*command, CHART, "--values", tmp_path / "values.yaml"]
    return subprocess.run(["helm", *arguments], capture_output=True, text=True)


def valid_objects(text):
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}
    for each in objects.values():
        kubernetes_validate.validate(each, "1.34", strict=True)
    return objects


def render(tmp_path, values):
    linted = helm(tmp_path, REQUIRED | values, "lint", "--strict")
    assert linted.returncode == 0, linted.stdout
    rendered = helm(tmp_path, REQUIRED | values, "template", "acme")
    assert rendered.returncode == 0, rendered.stderr
    return valid_objects(rendered.stdout)


def load_as_the_pod_would(tmp_path, objects, deployment):
    pod = objects["Deployment", deployment]["spec"]["template"]["spec"]
    container = pod["containers"][0]
    places = {mount["mountPath"]: tmp_path / mount["name"] for mount in container["volumeMounts"]}
    assert {place.name for place in places.values()} == {volume["name"] for volume in pod["volumes"]}
    contents = {"secrets": {"secret": "s" * 64, "redis-password": "p" * 64}}
    for volume in pod["volumes"]:
        if "configMap" in volume:
            contents[volume["name"]] = objects["ConfigMap", volume["configMap"]["name"]]["data"]
        if "persistentVolumeClaim" in volume:
            assert ("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]) in objects
    for name, files in contents.items():
        # As the kubelet lays a volume out.
        (tmp_path / name / "..2027").mkdir(parents=True)
        (tmp_path / name / "..data").symlink_to("..2027")
        for file, text in files.items():
            (tmp_path / name / file).symlink_to(f"..data/{file}")
            (tmp_path / name / file).write_text(substitute(text, places))
    settings = load_settings(tmp_path / "config" / "gateway.yaml")
    assert Policies.load(settings).by_backend.keys() == settings.backends.keys()
    assert settings.data_dir == tmp_path / "data"
    assert settings.server.lame_duck + settings.server.drain + 10 < pod["terminationGracePeriodSeconds"]
    assert settings.server.idle_timeout > 600
    ports = [port["containerPort"] for port in container["ports"]]
    assert ports == [settings.listen.port, settings.admin.port]
    return settings


def test_the_chart_with_its_defaults(tmp_path):
    objects = render(tmp_path, {})
    settings = load_as_the_pod_would(tmp_path, objects, "acme-gateway")
    assert list(settings.backends) == ["sample"]
    assert "@acme-redis:6379" in settings.redis
    for kind, name in (("Deployment", "acme-gateway"), ("StatefulSet", "acme-redis")):
        labels = objects[kind, name]["spec"]["template"]["metadata"]["labels"]
        assert objects["Service", name]["spec"]["selector"] == labels
        assert objects["NetworkPolicy", name]["spec"]["podSelector"]["matchLabels"] == labels
    (rule,) = objects["Ingress", "acme-gateway"]["spec"]["rules"]
    assert rule["host"] == "mcp.acme.example"
    assert rule["http"]["paths"][0]["backend"]["service"]["name"] == "acme-gateway"


def test_the_chart_with_every_option(tmp_path):
    objects = render(tmp_path, EVERY_OPTION)
    settings = load_as_the_pod_would(tmp_path, objects, "acme-gateway")
    assert not any(name == "acme-redis" for _, name in objects)
    assert settings.tls.key == tmp_path / "tls" / "tls.key"
    assert settings.server.trusted_proxies == ("10.0.0.0/8",)
    assert list(settings.backends) == ["crm"]
    assert list(settings.tenants["acme"].groups) == ["zebras", "ants"]  # Their order decides limits.
    pod = objects["Deployment", "acme-gateway"]["spec"]["template"]["spec"]
    (first,), user = pod["initContainers"], pod["securityContext"]
    (data,) = first["volumeMounts"]
    assert data in pod["containers"][0]["volumeMounts"]
    assert first["command"] == ["chown", f"{user['runAsUser']}:{user['fsGroup']}", data["mountPath"]]


def test_the_chart_with_nothing_optional(tmp_path):
    objects = render(tmp_path, NOTHING_OPTIONAL)
    load_as_the_pod_would(tmp_path, objects, "acme-gateway")
    assert not {"Ingress", "NetworkPolicy", "PersistentVolumeClaim"} & {kind for kind, _ in objects}


@pytest.mark.parametrize("missing", REQUIRED)
def test_the_chart_names_a_missing_value(tmp_path, missing):
    assert f"Set `{missing}`" in helm(tmp_path, REQUIRED | {missing: ""}, "template").stderr


def test_the_manifests_are_those_of_the_chart_and_keep_their_names(tmp_path):
    generated = tmp_path / "generated"
    subprocess.run([sys.executable, ROOT / "scripts" / "manifests", generated], check=True)
    for file in generated.rglob("*.yaml"):
        committed = MANIFESTS / file.relative_to(generated)
        assert committed.read_text() == file.read_text(), "Run scripts/manifests."

    objects = valid_objects(subprocess.check_output(["kustomize", "build", MANIFESTS]))
    load_as_the_pod_would(tmp_path, objects, "gateway")
    # Kubernetes would refuse a changed selector, and a renamed claim would be empty.
    assert objects["Deployment", "gateway"]["spec"]["selector"] == {"matchLabels": {"app": "gateway"}}
    assert objects["StatefulSet", "redis"]["spec"]["selector"] == {"matchLabels": {"app": "redis"}}
    assert ("PersistentVolumeClaim", "gateway-data") in objects
