"""Podman in network, mount and process namespaces of its own, so that the machine is left as it was.

The namespace reaches the package registries through slirp4netns, which needs no firewall rule. Ending its
first process ends every container. It takes root, but no daemon and no systemd.
"""

import contextlib
import ctypes
import fcntl
import os
import subprocess
import threading
from pathlib import Path

import pytest

from tests.interop.containers.engine import Engine
from tests.interop.installing import conda_packages, install

CLONE_NEWNET = 0x40000000
PREPARE = """
set -eu
ip link set lo up
mount --bind "$0/resolv.conf" /etc/resolv.conf
for folder in /run /dev/shm /var/cache /var/lib; do mount -t tmpfs tmpfs $folder; done
# crun refuses a machine that has both versions of cgroups.
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi
# For each step of a build, Podman runs a copy of itself that cannot find conda's libraries on its own.
ldconfig -X -f "$0/ld.so.conf" -C "$0/ld.so.cache"
mount --bind "$0/ld.so.cache" /etc/ld.so.cache
echo ready
exec tini -- sleep infinity
"""
CONTAINERS_CONF = """
[containers]
cgroups = "disabled"
cgroupns = "host"
log_driver = "k8s-file"
default_ulimits = ["nofile=4096:4096", "nproc=8192:8192"]
[network]
network_backend = "netavark"
firewall_driver = "nftables"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
runtime = "crun"
conmon_path = ["{podman}/bin/conmon"]
helper_binaries_dir = ["{podman}/bin", "{podman}/lib/podman", "{podman}/libexec/podman"]
[engine.runtimes]
crun = ["{podman}/bin/crun"]
"""
STORAGE_CONF = """
[storage]
driver = "overlay"
runroot = "/run/containers/storage"
graphroot = "{images}"
"""


def debian_files():
    """Has debian.tar, a root file system, and bin, with the programs that conda-forge lacks."""
    return install("container-debian", ["sh", "install.sh"], source=Path(__file__).with_name("debian"))


class Podman(Engine):
    """Its storage is the tests' own. Images and their build cache last in .tools."""

    compose_program = ("docker-compose",)

    def __init__(self, folder):
        super().__init__(folder, "mcp-gateway-test")
        if os.geteuid() != 0:
            pytest.fail("The tests of containers need a running Docker, or else root.", pytrace=False)
        podman = conda_packages("container-podman", "podman=5.8", "crun", "aardvark-dns")
        self._processes, self._stopping = [], threading.Event()
        self._images = install("container-images")
        files = {
            "resolv.conf": "nameserver 10.0.2.3\n",  # slirp4netns passes these queries on.
            "containers.conf": CONTAINERS_CONF.format(podman=podman),
            "storage.conf": STORAGE_CONF.format(images=self._images),
            "registries.conf": "",
            "ld.so.conf": f"{podman}/lib\ninclude /etc/ld.so.conf.d/*.conf\n",
            ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        self.env = {
            "PATH": f"{debian_files()}/bin:{os.environ['PATH']}:{podman}/bin",
            "HOME": str(folder),
            "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
            "DOCKER_HOST": "unix:///run/engine.sock",
        }
        self.program = podman / "bin" / "podman"

    def start(self):
        # Two runs would remove each other's containers, so the second waits.
        self._lock = os.open(self._images, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        namespaces = ["--net", "--mount", "--propagation=private", "--pid", "--mount-proc", "--kill-child"]
        outer = self._spawn("unshare", *namespaces, "sh", "-c", PREPARE, self.folder, stdout=subprocess.PIPE)
        assert outer.stdout.readline() == b"ready\n", (self.folder / "engine.log").read_text()
        self._pid = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
        self._spawn("slirp4netns", "--configure", "--mtu=65520", "--disable-host-loopback", self._pid, "tap0")
        # The last run may have been killed with its containers in place.
        self.cli("rm", "--all", "--force", "--time=0")
        self.cli("volume", "rm", "--all", "--force")
        self.cli("network", "prune", "--force")
        self.cli("image", "prune", "--force")
        self._spawn(*self._entering(), self.program, "system", "service", "--time=0", self.env["DOCKER_HOST"])
        self.run("timeout", "60", "sh", "-c", "until [ -S /run/engine.sock ]; do sleep 0.1; done")
        threading.Thread(target=self._run_health_checks, daemon=True).start()

    def _spawn(self, *command, **options):
        with open(self.folder / "engine.log", "ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            self._processes.append(subprocess.Popen(command, env=self.env, **options))
        return self._processes[-1]

    def _entering(self):
        return ["nsenter", f"--target={self._pid}", "--net", "--mount", "--pid"]

    def attempt(self, *command):
        done = super().attempt(*self._entering(), *command)
        # Now and then, Podman loses the folder into which it is unpacking a layer (its issue 29641).
        # An import or a build that failed in that way has stored no image, and can simply run again.
        if done.returncode != 0 and "unpacking failed" in done.stderr:
            done = super().attempt(*self._entering(), *command)
        return done

    def build(self, context, tag, *options):
        limits = ["--ulimit=nproc=8192", "--ulimit=nofile=4096"]
        fixed = ["--isolation=chroot", "--format=docker", "--pull=never", "--layers=false", *limits]
        self.cli("build", *fixed, f"--tag={tag}", *options, context)

    def build_service(self, checkout, service):
        """Compose builds only with BuildKit. So this gives Podman what Compose says of the service."""
        described = checkout.services()[service]
        build = described["build"]
        options = [f"--build-arg={name}={value}" for name, value in build.get("args", {}).items()]
        for name, image in build.get("additional_contexts", {}).items():
            options.append(f"--build-context={name}={image}")
        if "target" in build:
            options.append(f"--target={build['target']}")
        self.build(build["context"], described["image"], "--layers", *options)

    def _run_health_checks(self):
        """Podman leaves that to systemd."""
        while not self._stopping.wait(1):
            for name in self.cli("ps", "--quiet", "--filter=health=starting", check=False).split():
                self.cli("healthcheck", "run", name, check=False)

    @contextlib.contextmanager
    def network(self):
        """Moves this thread into the namespace's network, where the published ports are."""
        with open("/proc/thread-self/ns/net") as outside, open(f"/proc/{self._pid}/ns/net") as inside:
            _enter_network(inside)
            try:
                yield
            finally:
                _enter_network(outside)

    def stop(self):
        self._stopping.set()
        for process in self._processes:
            process.kill()
            process.communicate()
        os.close(self._lock)


def _enter_network(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
