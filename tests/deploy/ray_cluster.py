"""A real Ray cluster whose nodes have declared GPUs and a loopback address each.

By default Ray asks cloud metadata services and a public name server about its host. The settings
below turn that off, and the cluster's network namespace has no route out.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import psutil

from tests.support.hosts import Network
from tests.support.runs import alive

ROOT = Path(__file__).parents[2]


def node_of(gpu):
    """Node N lists its GPUs as N0, N1 and so on, so a GPU's name tells where it is."""
    return int(gpu) // 10


@contextlib.contextmanager
def ray_cluster(home, nodes):
    """The host of a cluster with a node for each dict of resources. The first node is the head."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with Network(home) as network:
        host = network.host("head")
        host.environment |= {
            "HOME": str(home),
            "RAY_TMPDIR": "/srv",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
        }
        (home / ".ray").mkdir()
        (home / ".ray/auth_token").write_text("ab" * 32)
        command = [sys.executable, "-m", "tests.deploy.ray_cluster", json.dumps(nodes)]
        host.head = host.start(*command, home / "address", folder=ROOT)
        host.wait_for(host.head, "test", "-s", home / "address")
        host.address = (home / "address").read_text()
        descendants = psutil.Process(host.head.pid).children(recursive=True)
        try:
            yield host
        finally:
            for process in alive(descendants):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def serve(nodes, address_file):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for number, resources in enumerate(nodes, start=1):
        gpus = resources.pop("GPU", 0)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(f"{number}{gpu}" for gpu in range(gpus))
        cluster.add_node(
            node_ip_address=f"127.0.0.{number}",
            include_dashboard=False,
            num_cpus=1,
            num_gpus=gpus,
            resources=resources,
            object_store_memory=100 << 20,
        )
    address_file.write_text(cluster.address)
    signal.pause()


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]), Path(sys.argv[2]))
