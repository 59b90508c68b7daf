"""The training loop. A step depends only on the seed and its index, so an interrupted job resumes exactly."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mucosa.recipes.schema import BaseRecipe
from mucosa.training.checkpointing import load_checkpoint, save_checkpoint
from mucosa.training.distributed import DistributedContext
from mucosa.training.history import HistoryWriter
from mucosa.training.schedules import get_lr_multiplier
from mucosa.training.state import TrainingState
from mucosa.utils.concurrency import prefetch
from mucosa.utils.progress import show_progress

CHECKPOINT_INTERVAL_S = 60.0
_GPU_SYNC_INTERVAL = 10  # steps between reads of the loss, each of which waits for the device


class TrainingJob[B](Protocol):
    module: nn.Module  # everything that a checkpoint holds besides the optimizer
    optimizer: Optimizer
    seed: tuple[int, ...]

    def load_batch(self, step: int) -> B:
        """Return the input of `step` on the device. It is called ahead of the loop, on other threads."""

    def compute_gradients(self, batch: B, progress: float) -> Tensor:
        """Leave the gradients, summed over all ranks, for the optimizer. Return this rank's part of the loss.

        The loss is a scalar, or has one entry per member.
        """

    def validate(self, state: TrainingState) -> bool:
        """Score the current weights, and return whether training should continue."""


def run_loop[B](
    job: TrainingJob[B],
    recipe: BaseRecipe,
    state: TrainingState,
    distributed: DistributedContext,
    checkpoint_file: Path,
    *,
    title: str,
    validation_count: int = 1,
    estimate_reserve_s: Callable[[], float] | None = None,
    history: HistoryWriter | None = None,
) -> TrainingState:
    """Train from `state`, or from `checkpoint_file` if it exists, until the budget is used.

    Args:
        validation_count: The number of evenly spaced calls of `job.validate` after step 0. The last is at the end.
        estimate_reserve_s: Times the work that follows training. It is called again near the end, because the speed
            of a shared machine drifts.
        history: Records every step, on the main process.
    """
    if checkpoint_file.is_file():
        state = load_checkpoint(checkpoint_file, job.module, job.optimizer)
    else:
        job.validate(state)
    history = history if distributed.is_main_process else None
    last_save_time = time.monotonic()
    start_time = last_save_time - state.elapsed_s
    is_cpu = distributed.device_config.is_cpu
    unread_losses: list[Tensor] = []
    learning_rates: list[float] = []  # of the same steps

    def save() -> None:
        if history:
            history.flush()
        if distributed.is_main_process:
            save_checkpoint(checkpoint_file, job.module, job.optimizer, state)

    def count_due_validations() -> int:
        return int(state.progress * validation_count + 1e-9)

    with (
        _defer_stop_signals() as signals,
        history.open(state.step) if history else nullcontext(),
        show_progress(title, 1) as update_progress,
        closing(prefetch(job.load_batch, count(state.step), 1 if is_cpu else None)) as batches,
    ):
        while state.progress < 1 and not state.stop_reason:
            learning_rates.append(recipe.lr * get_lr_multiplier(state.progress, recipe))
            unread_losses.append(_run_step(job, next(batches), state, recipe))
            state.step += 1
            if not is_cpu and state.step % _GPU_SYNC_INTERVAL and count_due_validations() == state.validation_count:
                continue

            totals = torch.cat([*unread_losses, unread_losses[0].new_tensor([len(signals)])])
            *losses, signal_count = distributed.all_reduce_sum(totals).tolist()
            member_losses = np.reshape(losses, (len(unread_losses), -1))
            unread_losses.clear()
            _record_losses(state, member_losses.mean(axis=1).tolist())
            if state.stop_reason:
                break
            now = time.monotonic()
            state.elapsed_s, is_save_due = distributed.broadcast(
                (now - start_time, now - last_save_time > CHECKPOINT_INTERVAL_S)
            )
            if history:
                history.add_steps(state, member_losses.tolist(), learning_rates)
            learning_rates.clear()
            if is_save_due and estimate_reserve_s and _is_near_end(state):
                state.update_reserve(distributed.broadcast(estimate_reserve_s()))
            if count_due_validations() > state.validation_count:
                state.validation_count = count_due_validations()
                if not distributed.broadcast(job.validate(state)):
                    state.stop_reason = "it no longer improved"
                if history:
                    history.add_validation(state)
            if is_save_due or signal_count:
                save()
                last_save_time = time.monotonic()
            if signal_count:
                raise KeyboardInterrupt
            update_progress(state.progress)
    if signals:
        save()
        raise KeyboardInterrupt
    return state


def _run_step[B](job: TrainingJob[B], batch: B, state: TrainingState, recipe: BaseRecipe) -> Tensor:
    for group in job.optimizer.param_groups:
        group["lr"] = group["peak_lr"] * get_lr_multiplier(state.progress, recipe)
    torch.manual_seed(int(np.random.SeedSequence([*job.seed, state.step]).generate_state(1)[0]))
    job.optimizer.zero_grad()
    loss = job.compute_gradients(batch, state.progress)
    job.optimizer.step()
    return loss.detach().float().reshape(-1)


def _record_losses(state: TrainingState, losses: list[float]) -> None:
    """Add the losses of the steps up to `state.step` to the running mean, or stop at one that is not finite."""
    for step, loss in enumerate(losses, state.step - len(losses) + 1):
        if not math.isfinite(loss):
            state.step, state.stop_reason = step - 1, f"the loss became {loss} at step {step}"
            return
        state.record_loss(loss, step)


def _is_near_end(state: TrainingState) -> bool:
    if state.max_seconds is None:
        return False
    return state.max_seconds - state.elapsed_s < state.reserved_s + CHECKPOINT_INTERVAL_S


@contextmanager
def _defer_stop_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM, so that the loop can save a checkpoint first. A second SIGINT raises at once."""
    signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signals:
            raise KeyboardInterrupt
        signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        previous_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
