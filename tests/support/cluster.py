import asyncio
import copy
import itertools

import yaml

from tests.support.gateway import Gateway
from tests.support.waiting import free_port

SECRET = "a secret that both replicas share"


class Cluster(Gateway):
    """Two replicas on one Redis. Its own clients send each request to the other one.

    They share a folder, so one set of policies, one log and one audit file. `replicas` are plain
    gateways, whose clients stay with them.
    """

    def __init__(self, folder, backends, policies=None, **config):
        super().__init__(folder, backends, policies, **{"secret": SECRET} | config)
        self.replicas = [self._replica(number) for number in range(2)]
        self.write_config()

    def _replica(self, number):
        replica = copy.copy(self)
        replica.__class__ = Gateway
        replica.port, replica.admin_port = free_port(), free_port()
        replica.url = f"http://127.0.0.1:{replica.port}/mcp"
        replica.admin = f"http://127.0.0.1:{replica.admin_port}"
        replica.config_file = self.folder / f"replica{number}.yaml"
        return replica

    def write_config(self):
        super().write_config()
        for replica in getattr(self, "replicas", ()):
            ports = {"listen": f"127.0.0.1:{replica.port}", "admin": f"127.0.0.1:{replica.admin_port}"}
            replica.config_file.write_text(yaml.safe_dump(self.config | ports, sort_keys=False))

    async def start(self):
        await asyncio.gather(*(replica.start() for replica in self.replicas))
        return self

    async def stop(self):
        return max(await asyncio.gather(*(replica.stop() for replica in self.replicas)))

    async def close(self):
        await asyncio.gather(*(replica.close() for replica in self.replicas))

    def urls(self):
        return itertools.cycle([replica.url for replica in self.replicas])

    async def samples(self):
        return [sample for replica in self.replicas for sample in await replica.samples()]

    async def reloading(self, change, result="ok"):
        before = await self.metric("mcp_gateway_reloads_total", result=result)
        change()
        await self.reaches("mcp_gateway_reloads_total", before + len(self.replicas), result=result)
