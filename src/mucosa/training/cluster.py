"""Starts Lightning Fabric in processes that `torchrun` or `srun` has launched."""

from __future__ import annotations

import logging
import os
from datetime import timedelta

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.strategies.ddp import DDPStrategy

# The other ranks wait in a collective while rank 0 prepares the data, which can take hours.
COLLECTIVE_TIMEOUT = timedelta(days=7)
_MIN_PORT, _PORT_COUNT = 15_000, 10_000


class _LaunchedEnvironment(ClusterEnvironment):
    """Presents each process as a node with one device.

    Fabric's own detection rejects `srun --ntasks`, tasks that see one GPU each, and jobs named `bash` or `interactive`.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        if address := os.environ.get("MASTER_ADDR"):
            return address
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
        return SLURMEnvironment.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        if port := os.environ.get("MASTER_PORT"):
            return int(port)
        # Jobs, and steps of one job, may share a node.
        job_id, step_id = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        return _MIN_PORT + (job_id + 101 * step_id) % _PORT_COUNT

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._world_size

    def global_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return 0

    def set_world_size(self, size: int) -> None:
        """The launcher has fixed it."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has fixed it."""


def launch_fabric(device: torch.device, rank: int, world_size: int) -> Fabric:
    logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
    fabric = Fabric(
        accelerator=device.type,
        strategy=DDPStrategy(cluster_environment=_LaunchedEnvironment(rank, world_size), timeout=COLLECTIVE_TIMEOUT),
        devices=[device.index] if device.type == "cuda" else 1,
        num_nodes=world_size,
    )
    fabric.launch()
    return fabric
