from types import SimpleNamespace

import pytest
import torch

from mucosa.models.device import DeviceConfig
from mucosa.recipes.schema import BaseRecipe
from mucosa.reports.history import build_history_charts, read_history
from mucosa.training.distributed import DistributedContext
from mucosa.training.history import HistoryWriter
from mucosa.training.loop import run_loop
from mucosa.training.optimizers import build_optimizer
from mucosa.training.state import TrainingState

RECIPE = BaseRecipe(name="", encoder="", size=28, tuned=0, minutes=10, batch=1, lr=0.1)


class FakeJob:
    """Each step advances a fake clock by five seconds. The loss of step `n` is `losses[n]`, or else 1."""

    def __init__(self, losses=()):
        self.now, self.seed, self.module, self.losses = 0, (0,), torch.nn.Linear(1, 1), dict(losses)
        self.optimizer = build_optimizer(RECIPE, self.module.parameters())
        self.validated_steps = []

    def load_batch(self, step):
        return step

    def compute_gradients(self, batch, progress):
        self.now += 5
        return torch.tensor(self.losses.get(batch, 1.0))

    def validate(self, state):
        self.validated_steps.append(state.step)
        return True


def run_job(job, state, directory, device="cpu", **options):
    distributed = DistributedContext(DeviceConfig(torch.device(device), torch.float32))
    return run_loop(job, RECIPE, state, distributed, directory / "checkpoint", title="", **options)


@pytest.mark.parametrize("scoring_s", [60, 150, 290])
def test_run_loop_keeps_the_budget_despite_a_wrong_first_estimate_of_scoring(scoring_s, tmp_path, monkeypatch):
    job = FakeJob()
    monkeypatch.setattr("mucosa.training.loop.time", SimpleNamespace(monotonic=lambda: job.now))
    state = run_job(job, TrainingState(None, 450, reserved_s=150), tmp_path, estimate_reserve_s=lambda: scoring_s)
    assert job.now + scoring_s == pytest.approx(600, rel=0.1)
    assert state.validation_count == 1


# On any device but the CPU, the loop reads the losses only every few steps.
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_run_loop_validates_on_schedule_and_stops_at_a_non_finite_loss(tmp_path, device):
    job = FakeJob()
    assert run_job(job, TrainingState(27, None), tmp_path, device, validation_count=3).loss == 1
    assert job.validated_steps == [0, 9, 18, 27]
    state = run_job(FakeJob({12: torch.nan}), TrainingState(27, None), tmp_path, device)
    assert (state.step, state.stop_reason) == (12, "the loss became nan at step 13")


def test_run_loop_writes_each_step_to_the_history_once_despite_a_resume(tmp_path, monkeypatch):
    job = FakeJob({step: step + 1.0 for step in range(30)})
    monkeypatch.setattr("mucosa.training.loop.time", SimpleNamespace(monotonic=lambda: job.now))
    # The only checkpoint is that of step 13, so the second call repeats steps 14 to 20.
    run_job(job, TrainingState(20, None), tmp_path, history=HistoryWriter(tmp_path, {0: "=a"}, {}))
    with (tmp_path / "history.csv").open("a") as stream:
        stream.write("1,0.5,other,0.25,0.1\n2,0.6,oth")
    run_job(job, TrainingState(20, None), tmp_path, history=HistoryWriter(tmp_path, {0: "=a"}, {}))
    rows = read_history(tmp_path)
    assert [row["loss"] for row in rows if row["member"] == "other"] == ["0.25"]
    assert [(int(row["step"]), float(row["loss"])) for row in rows if row["member"] == "=a"] == [
        (step, step) for step in range(1, 21)
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_run_loop_records_the_loss_and_validation_of_each_member(tmp_path, device):
    job = FakeJob({step: [1.0, 3.0] for step in range(12)})
    job.validate = lambda state: state.history.append({"member": 4, "step": state.step, "score": 0.7}) or True
    history = HistoryWriter(tmp_path, {2: "a", 4: "b"}, {"score": "validation"})
    assert run_job(job, TrainingState(12, None), tmp_path, device, validation_count=2, history=history).loss == 2
    charts = build_history_charts(tmp_path)
    assert {name: set(losses) for name, (_, losses) in charts["history_loss"].lines.items()} == {"a": {1}, "b": {3}}
    assert [values.tolist() for values in charts["history_validation"].lines["b"]] == [[6, 12], [0.7, 0.7]]
