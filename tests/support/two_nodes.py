"""Runs a command on a Ray cluster of two nodes, each with one stand-in GPU and a working folder of its own.

    python two_nodes.py COMMAND...

Start it through private_ray, which keeps the nodes on loopback and ends them. `ray start` allows no second node there.
"""

import os
import subprocess
import sys
from contextlib import chdir

from ray.cluster_utils import Cluster

cluster = Cluster()
for folder in ("first_node", "second_node"):
    os.makedirs(folder, exist_ok=True)
    with chdir(folder):
        cluster.add_node(num_cpus=6, num_gpus=1, object_store_memory=200_000_000, include_dashboard=False)
assert cluster.address.startswith("127.0.0.1:")
os._exit(subprocess.call(sys.argv[1:], env=os.environ | {"RAY_ADDRESS": cluster.address}))
