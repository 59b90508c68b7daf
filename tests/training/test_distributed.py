"""Two real gloo processes on this machine against one."""

import os
import runpy
import socket
import subprocess
import sys

import pytest
import torch
from factories import PRETRAIN_SMOKE_SETTINGS, TUNED_SMOKE_SETTINGS, load_run_weights

from mucosa.data.synthetic import CENTRE_TINTS, SyntheticDataGenerator
from mucosa.models.device import DeviceConfig
from mucosa.training.distributed import DistributedContext, read_rank_and_world_size

SGD = {"optimiser": "sgd", "lr": 0.01, "encoder_lr": 0.01, "steps": 3, "warmup": 0}
WHOLE_RESNET = SGD | {"encoder": "test_resnet", "tuned": 1}
# With one frame per rank, a rank often has no frame that a member may train on.
SHARED_BATCH_NORM = TUNED_SMOKE_SETTINGS | SGD | {"steps": 4, "batch": 2, "taps": [0.75], "tuned": 0.5}
JOBS = {
    "vit": ("train", {"settings": TUNED_SMOKE_SETTINGS | SGD}),
    "resnet": ("train", {"folds": "none", "settings": TUNED_SMOKE_SETTINGS | WHOLE_RESNET}),
    "one_fold": ("train", {"only_fold": "Alder", "settings": SHARED_BATCH_NORM | {"encoder": "test_resnet"}}),
    "all_folds": ("train", {"settings": SHARED_BATCH_NORM | {"encoder": "test_efficientnet"}}),
} | {
    method: ("pretrain", {"method": method, "settings": PRETRAIN_SMOKE_SETTINGS | WHOLE_RESNET})
    for method in ("byol", "moco", "barlow")
}
SCRIPT = f"""
import mucosa
for name, (command, options) in {JOBS}.items():
    getattr(mucosa, command)(data, f"{{output_directory}}/{{name}}", **options)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, data = tmp_path_factory.mktemp("distributed"), []
    for name in list(CENTRE_TINTS)[:3]:
        data.append(str(SyntheticDataGenerator(side=48).write_centre(root / name, name, 6)))
    script = root / "jobs.py"
    script.write_text(f"data, output_directory = {data}, {str(root / 'one')!r}{SCRIPT}")
    runpy.run_path(script)
    script.write_text(f"data, output_directory = {data}, {str(root / 'two')!r}{SCRIPT}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, script], check=True, timeout=400)
    return root


@pytest.mark.parametrize("job", JOBS)
def test_two_processes_match_one_at_the_same_total_batch_size(runs, job):
    expected, actual = (load_run_weights(runs / name / job) for name in ("one", "two"))
    if job == "moco":  # each rank keeps its own running statistics, by design
        expected, actual = (
            {name: tensor for name, tensor in weights.items() if name.endswith(("weight", "bias"))}
            for weights in (*expected, *actual)
        )
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=2e-4)


SLURM_SCRIPT = """
import torch
from mucosa.models.device import DeviceConfig
from mucosa.training.distributed import DistributedContext
distributed = DistributedContext(DeviceConfig.detect("cpu"))
timeout = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout
print(distributed.rank, distributed.all_reduce_sum(torch.tensor(distributed.rank + 1)).item(), timeout.days)
"""


def test_srun_tasks_connect_under_ntasks_in_an_interactive_job():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = os.environ | {"MASTER_PORT": str(port), "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_JOB_NAME": "bash"}
    environment |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", SLURM_SCRIPT],
            env=environment | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [task.communicate(timeout=200)[0].splitlines()[-1] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert outputs == ["0 3 7", "1 3 7"]


def test_a_batch_script_without_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert read_rank_and_world_size() == (0, 1)
    assert DistributedContext(DeviceConfig.detect("cpu")).get_rank_slice(8) == slice(0, 8)
