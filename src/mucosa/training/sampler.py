"""Step-indexed sampling: a batch depends only on the seed, the step and earlier steps' losses."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def sample_batch_indices(sample_count: int, batch_size: int, step: int, seed: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the indices of batch `step` in an endless sequence of shuffled epochs."""
    epochs, offsets = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), sample_count)
    pairs = zip(epochs.tolist(), offsets, strict=True)
    return np.array([_shuffle_epoch(sample_count, (*seed, epoch))[offset] for epoch, offset in pairs])


@lru_cache(maxsize=8)
def _shuffle_epoch(sample_count: int, seed: tuple[int, ...]) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(sample_count)


class HardNegativeSampler(nn.Module):
    """Draws negative frames in proportion to their last loss, as prioritized replay does (Schaul et al., 2016).

    Batches are loaded ahead of the loop, so a step uses a snapshot of the losses from `_DELAY` or more steps earlier.
    The buffers are part of the checkpoint, which keeps resuming exact.
    """

    _INTERVAL, _DELAY = 50, 25  # steps; the delay must exceed the depth of prefetching
    _MIN_LOSS = 0.02  # so that an easy frame is drawn again in the end
    losses: Tensor
    snapshots: Tensor

    def __init__(self, negative_count: int) -> None:
        super().__init__()
        self.register_buffer("losses", torch.full((negative_count,), torch.nan))  # NaN until the frame is drawn
        self.register_buffer("snapshots", torch.ones(2, negative_count))
        self._pending: list[tuple[NDArray[np.intp], Tensor]] = []
        self.register_state_dict_pre_hook(lambda *_: self._store_pending())

    def sample_indices(self, count: int, step: int, rng: np.random.Generator) -> NDArray[np.int64]:
        weights = self.snapshots[(step - self._DELAY) // self._INTERVAL % 2].double().numpy()
        return rng.choice(len(weights), count, p=weights / weights.sum())

    def record_losses(self, step: int, indices: NDArray[np.intp], losses: Tensor) -> None:
        """Record the losses of the frames drawn at `step`. They are read from the device only once per interval."""
        self._pending.append((indices, losses))
        if (step + 1) % self._INTERVAL == 0:
            self._store_pending()
            weights = self.losses + self._MIN_LOSS
            # A frame that has not been drawn counts as harder than most, so that it soon is.
            self.snapshots[(step + 1) // self._INTERVAL % 2] = weights.nan_to_num(2 * float(weights.nanmean()))

    def _store_pending(self) -> None:
        for indices, losses in self._pending:
            self.losses.numpy()[indices] = losses.float().cpu().numpy()
        self._pending.clear()
