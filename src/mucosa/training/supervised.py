"""Supervised training. Members that share a trunk train together, so that it runs once per step."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from mucosa.data.splits import Indices
from mucosa.models.base import Features, MemberModel, Targets
from mucosa.models.torch_backend import FeatureExtractor
from mucosa.models.trunk import select_rows
from mucosa.training.best_weights import BestWeights
from mucosa.training.data_loader import Batch, DataLoader
from mucosa.training.optimizers import build_optimizer
from mucosa.training.state import TrainingState
from mucosa.training.sync_batch_norm import convert_sync_batch_norm


class SupervisedJob:
    """Each member learns from those frames of every batch that are among its `train_indices`.

    Args:
        validation_fn: Scores a member, given its index. If it is given, each member keeps its best weights.
        mines_negatives: Draw the negatives with the highest loss most often. This is only for a single member, since
            its losses would otherwise carry the labels of other members' holdout frames into their training.
    """

    def __init__(
        self,
        members: Mapping[int, MemberModel],
        train_indices: Mapping[int, Indices],
        data_loader: DataLoader,
        extract_features: FeatureExtractor,
        validation_fn: Callable[[int], float] | None = None,
        *,
        mines_negatives: bool = False,
    ) -> None:
        self.members, self.seed = members, data_loader.seed
        self._data_loader, self._extract_features, self._validation_fn = data_loader, extract_features, validation_fn
        self._recipe, self._distributed = data_loader.recipe, data_loader.distributed
        self._mines_negatives = mines_negatives and data_loader.negative_row_count > 0
        all_indices = np.arange(max(int(data_loader.indices.max()) + 1, data_loader.negative_indices.stop))
        is_negative = np.isin(all_indices, data_loader.negative_indices)
        self._is_train_frame = {index: np.isin(all_indices, train_indices[index]) | is_negative for index in members}
        for member in members.values():
            member.move_to(self._distributed.device_config, frozen=False)
        self._batch_norms = {index: convert_sync_batch_norm(members[index], self._distributed) for index in members}
        self._best_weights = {index: BestWeights(member) for index, member in members.items()} if validation_fn else {}
        samplers = [data_loader.negative_sampler] if self._mines_negatives else []
        self.module: nn.Module = nn.ModuleList([*members.values(), *self._best_weights.values(), *samplers])
        self.optimizer = build_optimizer(
            self._recipe,
            self.module.parameters(),
            [parameter for member in members.values() for parameter in member.get_encoder_parameters()],
            [parameter for member in members.values() for parameter in member.get_no_decay_parameters()],
        )

    def load_batch(self, step: int) -> Batch:
        return self._data_loader.load_batch(step)

    def compute_gradients(self, batch: Batch, progress: float) -> Tensor:
        features = self._extract_features(batch.pixels)
        member_losses = torch.zeros(len(self.members), device=self._distributed.device_config.device)
        for position, (index, member) in enumerate(self.members.items()):
            global_row_count = int(self._is_train_frame[index][batch.global_indices].sum())
            if not global_row_count:
                continue
            rows = np.flatnonzero(self._is_train_frame[index][batch.local_indices])
            for batch_norm in self._batch_norms[index]:
                batch_norm.ignores_input = len(rows) == 0
            if len(rows):
                losses = self._compute_losses(member, features, batch.targets, rows)
                loss = losses.sum() / global_row_count
                loss.backward()
                member_losses[position] = loss.detach()
                if self._mines_negatives:
                    self._record_negative_losses(batch, losses.detach())
            elif self._batch_norms[index]:
                # This rank must join batch norm's collectives, so it runs one row that has no effect.
                (0 * self._compute_losses(member, features, batch.targets, np.zeros(1, np.intp)).sum()).backward()
            self._distributed.all_reduce_gradients(member.parameters())
            if self._recipe.clip:
                nn.utils.clip_grad_norm_(member.parameters(), self._recipe.clip)
        return member_losses

    def _record_negative_losses(self, batch: Batch, local_losses: Tensor) -> None:
        data_loader, batch_size = self._data_loader, len(batch.global_indices)
        losses = local_losses.new_zeros(batch_size)
        losses[self._distributed.get_rank_slice(batch_size)] = local_losses
        rows = slice(batch_size - data_loader.negative_row_count, None)
        offsets = batch.global_indices[rows] - data_loader.negative_indices.start
        data_loader.negative_sampler.record_losses(batch.step, offsets, self._distributed.all_reduce_sum(losses)[rows])

    def _compute_losses(self, member: MemberModel, features: Features, targets: Targets, rows: Indices) -> Tensor:
        device_config = self._distributed.device_config
        if len(rows) < len(next(iter(features.values()))):
            row_tensor = device_config.move_tensor(torch.from_numpy(rows))
            features, targets = select_rows(features, row_tensor), targets.select_rows(row_tensor)
        with device_config.autocast():
            return member.train().compute_loss(features, targets)

    def validate(self, state: TrainingState) -> bool:
        if self._validation_fn and state.step:
            for index, member in self.members.items():
                member.eval()
                score = self._validation_fn(index)
                if all(score > entry["score"] for entry in state.history if entry["member"] == index):
                    self._best_weights[index].update(member)
                state.history.append({"member": index, "step": state.step, "score": score})
        return True

    def get_final_weights(self, index: int) -> dict[str, Tensor]:
        return self._best_weights[index].get_weights() if self._validation_fn else self.members[index].state_dict()
