"""Trains the members of a run, each into its own directory."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import batched

import numpy as np
import torch

from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.dataset import Frame
from mucosa.data.io.frames import iterate_readers
from mucosa.data.splits import Indices
from mucosa.errors import InputError
from mucosa.evaluation.out_of_fold import score_out_of_fold
from mucosa.evaluation.summary import build_task_metrics
from mucosa.inference.predictor import Predictor
from mucosa.metrics.results_table import ResultsTable
from mucosa.models.base import MemberModel
from mucosa.models.checkpoint import save_weights
from mucosa.models.loading import load_members
from mucosa.models.torch_backend import FeatureExtractor, TorchBackend, build_feature_extractor
from mucosa.training.best_weights import average_weights
from mucosa.training.budget import TimeBudget, compute_max_steps
from mucosa.training.cache import CachedFeatureExtractor, TensorCache
from mucosa.training.data_loader import DataLoader
from mucosa.training.datasets import CachedDataset
from mucosa.training.distributed import DistributedContext
from mucosa.training.history import HistoryWriter
from mucosa.training.loop import run_loop
from mucosa.training.members import MemberRole, MemberSpec
from mucosa.training.plan import TrainingPlan, make_preprocessing
from mucosa.training.state import TrainingState
from mucosa.training.supervised import SupervisedJob
from mucosa.utils.io import acquire_locks, write_json
from mucosa.utils.progress import iterate_with_progress, log_message

_REPORT_S, _REPORT_S_PER_FRAME = 3, 0.008
_MIN_TRAINING_FRACTION = 0.2  # of the time budget
_TIMED_VALIDATION_COUNT = 5  # if the number of epochs is unknown
_VALIDATION_METRICS = ("dice", "ap50", "accuracy")  # the first that is defined selects checkpoints


class Trainer:
    def __init__(
        self, plan: TrainingPlan, run: RunDirectory, distributed: DistributedContext, negatives: Sequence[Frame] = ()
    ) -> None:
        self.plan, self.run, self.distributed, self.negatives = plan, run, distributed, negatives
        frames = [*plan.data.frames, *negatives]
        self._negative_indices = range(len(plan.data.frames), len(frames))
        recipe, trunk = plan.recipe, plan.builder.trunk
        self._device_config = distributed.device_config
        if not run.trunk_file.is_file():
            save_weights(run.trunk_file, trunk.state_dict())
        self._cache = TensorCache(run.cache_directory, recipe.cache_gb)
        self._dataset = CachedDataset(
            plan.data.with_frames(frames), make_preprocessing(recipe, is_training=True), self._cache
        )
        self._extract_features: FeatureExtractor = build_feature_extractor(trunk, self._device_config)
        self._shares_trunk = len(trunk.stages) > 0
        # A GPU runs the trunk faster than a disk returns its output.
        self._caches_features = self._shares_trunk and recipe.augment == "none" and self._device_config.is_cpu
        if self._caches_features:
            key_suffix = f"features.{self._device_config.dtype}"
            self._extract_features = CachedFeatureExtractor(self._extract_features, self._cache, key_suffix)

    def train(self, member_indices: Sequence[int], budget: TimeBudget) -> None:
        """Train those members that are not done, leaving enough of `budget` to score them."""
        pending = self.distributed.broadcast([index for index in member_indices if not self.is_done(index)])
        if not pending:
            return
        with self.distributed.main_process_first():
            self._fill_cache(pending)
        estimate_reserve_s, reserved_s = self._reserve_scoring_time(member_indices, budget)
        independent = [index for index in pending if not self.plan.members[index].initial_members]
        groups = [independent] if self._shares_trunk and independent else [[index] for index in independent]
        groups += [[index] for index in pending if index not in independent]
        weights = [self._get_budget_fraction(group) for group in groups]
        for position, group in enumerate(groups):
            if not self.distributed.broadcast(all(map(self.is_done, self.plan.members[group[0]].initial_members))):
                continue  # another command finishes those members, and then trains this one
            lock_files = [self.run.cache_directory / f"member-{index + 1}.lock" for index in group]
            with acquire_locks(
                lock_files if self.distributed.is_main_process else [], f"the same member of {self.run.path}"
            ):
                if self.distributed.broadcast(all(map(self.is_done, group))):
                    continue
                max_seconds = budget.allocate_s(reserved_s, weights[position] / sum(weights[position:]))
                state = self.distributed.broadcast(TrainingState(self._get_max_steps(group), max_seconds, reserved_s))
                self._train_group(group, state, estimate_reserve_s if position == len(groups) - 1 else None)

    def _get_stage_fraction(self, spec: MemberSpec) -> float:
        """Return the fraction of the budget for the fold members together, or for the final model."""
        if spec.role is MemberRole.CROSS_VALIDATION:
            return 1 - self.plan.recipe.final_fraction
        return self.plan.recipe.final_fraction if spec.initial_members else 1

    def _get_budget_fraction(self, group: Sequence[int]) -> float:
        spec = self.plan.members[group[0]]
        stage_size = sum(other.role is spec.role for other in self.plan.members)
        return self._get_stage_fraction(spec) * len(group) / stage_size

    def _get_max_steps(self, group: Sequence[int]) -> int | None:
        max_steps = compute_max_steps(self.plan.recipe, len(self._get_sampled_indices(group)))
        return max_steps and max(1, round(max_steps * self._get_stage_fraction(self.plan.members[group[0]])))

    def is_done(self, member_index: int) -> bool:
        return self.run.get_done_file(member_index).is_file()

    def load_predictor(self, member_indices: Sequence[int]) -> Predictor:
        """Return a predictor on the stored weights of these members. Its metadata names every member of the plan."""
        members = load_members(self.run, self.plan.builder, member_indices)
        for member in members.values():
            member.move_to(self._device_config, frozen=True)
        return self._create_predictor(members)

    def _create_predictor(self, members: Mapping[int, MemberModel]) -> Predictor:
        metadata = self.plan.metadata.model_copy(update={"members": tuple(spec.name for spec in self.plan.members)})
        return Predictor(metadata, TorchBackend(self._extract_features, members, self._device_config))

    def _get_sampled_indices(self, group: Sequence[int]) -> Indices:
        """Return the frames that batches are drawn from."""
        # On a shared trunk these are all members' frames, so that a member trains the same alone as with the others.
        specs = [self.plan.members[index] for index in group]
        if self._shares_trunk:
            specs = [spec for spec in self.plan.members if any(spec.role is other.role for other in specs)]
        return np.unique(np.concatenate([spec.train_indices for spec in specs]))

    def _fill_cache(self, member_indices: Sequence[int]) -> None:
        indices = [*self._get_sampled_indices(member_indices).tolist(), *self._negative_indices]
        self._dataset.fill_cache(indices)
        if not self._caches_features:
            return
        for chunk in batched(iterate_with_progress(indices, "Encoding frames", len(indices)), 8):
            if self._cache.is_full:
                log_message(
                    "The cache has reached cache_gb, or filled the disk; the other frames are encoded each time."
                )
                break
            self._extract_features(torch.from_numpy(np.stack([self._dataset[index].image for index in chunk])))

    def _reserve_scoring_time(
        self, member_indices: Sequence[int], budget: TimeBudget
    ) -> tuple[Callable[[], float] | None, float]:
        """Return a function that estimates the seconds to reserve for scoring, and its first estimate."""
        if budget.minutes is None:
            return None, 0
        required_s = self._estimate_scoring_s(member_indices)
        max_reserved_s = budget.remaining_s - _MIN_TRAINING_FRACTION * budget.total_s
        if required_s > max_reserved_s:
            excess_s = required_s - max_reserved_s
            log_message(f"Reading and scoring use up --minutes, so this takes about {excess_s:.0f} s longer.")
        return lambda: min(self._estimate_scoring_s(member_indices), max_reserved_s), min(required_s, max_reserved_s)

    @cached_property
    def _timing_predictor(self) -> Predictor:
        """An untrained member that has had its warm-up pass."""
        predictor = self._create_predictor(
            {0: self.plan.builder.build_member([0]).move_to(self._device_config, frozen=True)}
        )
        self._time_frame_s(predictor)
        return predictor

    def _time_frame_s(self, predictor: Predictor) -> float:
        indices = self.plan.members[0].train_indices[: predictor.backend.batch_size]
        start_time = time.monotonic()
        list(predictor.predict_members(iterate_readers(self.plan.data.frames[index] for index in indices), [0]))
        return (time.monotonic() - start_time) / len(indices)

    def _estimate_scoring_s(self, member_indices: Sequence[int]) -> float:
        holdout_count = sum(len(self.plan.members[index].holdout_indices) for index in member_indices)
        # On withheld frames every member runs, and each adds about a third to the cost of one.
        frame_count = holdout_count + len(self.plan.split.test) * (1 + (len(self.plan.metadata.members) - 1) / 3)
        return _REPORT_S + frame_count * (self._time_frame_s(self._timing_predictor) + _REPORT_S_PER_FRAME)

    def _validate_member(self, index: int, member: MemberModel) -> float:
        data = self.plan.data
        frames = [data.frames[row] for row in self.plan.members[index].validation_indices]
        results, _ = score_out_of_fold(self._create_predictor({index: member}), data, {index: frames}, calibrate=False)
        metrics = build_task_metrics(ResultsTable.from_frame_results(results, data.classes), data.classes)
        with np.errstate(invalid="ignore"):
            scores = [metrics[name](np.ones((1, len(results))))[0] for name in _VALIDATION_METRICS if name in metrics]
        return next((float(score) for score in scores if np.isfinite(score)), 0.0)

    def _initialize_member(self, spec: MemberSpec) -> MemberModel:
        member = self.plan.builder.build_member(spec.seed)
        if spec.initial_members:
            sources = load_members(self.run, self.plan.builder, spec.initial_members)
            member.load_state_dict(average_weights([source.state_dict() for source in sources.values()]))
        return member

    def _train_group(
        self, group: Sequence[int], state: TrainingState, estimate_reserve_s: Callable[[], float] | None
    ) -> None:
        """Train members on the same batches, and store them."""
        plan, recipe = self.plan, self.plan.recipe
        specs = {index: plan.members[index] for index in group}
        members = {index: self._initialize_member(spec) for index, spec in specs.items()}
        indices = self._get_sampled_indices(group)
        seed = (plan.seed,) if self._shares_trunk and not specs[group[0]].initial_members else specs[group[0]].seed
        job = SupervisedJob(
            members,
            {index: spec.train_indices for index, spec in specs.items()},
            DataLoader(
                self._dataset, indices, plan.data.classes, recipe, self.distributed, seed, self._negative_indices
            ),
            self._extract_features,
            None if recipe.select == "last" else lambda index: self._validate_member(index, members[index]),
            mines_negatives=not any(len(spec.holdout_indices) for spec in specs.values()),
        )
        names = ", ".join(spec.name for spec in specs.values())
        member_numbers = "-".join(str(index + 1) for index in group)
        checkpoint_file = self.run.cache_directory / f"checkpoint-{member_numbers}.safetensors"
        # At most one validation per epoch, or validation would take longer than training.
        epoch_count = (
            round(state.max_steps * recipe.batch / len(indices)) if state.max_steps else _TIMED_VALIDATION_COUNT
        )
        state = run_loop(
            job,
            recipe,
            state,
            self.distributed,
            checkpoint_file,
            title=f"Training {names}",
            validation_count=max(1, min(recipe.checkpoints, epoch_count)),
            estimate_reserve_s=estimate_reserve_s,
            history=HistoryWriter(
                self.run.path, {index: spec.name for index, spec in specs.items()}, {"score": "validation"}
            ),
        )
        if state.stop_reason:
            raise InputError(
                f"Training of {names} stopped, because {state.stop_reason}.\n"
                "Train into a new directory with a lower --set lr."
            )
        with self.distributed.main_process_first():
            if self.distributed.is_main_process:
                for index in group:
                    self._save_member(index, job.get_final_weights(index), state)
                checkpoint_file.unlink(missing_ok=True)

    def _save_member(self, index: int, weights: Mapping[str, torch.Tensor], state: TrainingState) -> None:
        spec = self.plan.members[index]
        save_weights(self.run.get_weights_file(index), weights)
        history = [entry for entry in state.history if entry["member"] == index]
        record = {
            "fold": spec.name,
            "frames": len(spec.train_indices),
            "steps": state.step,
            "loss": state.loss,
            "seconds": state.elapsed_s,
            "checkpoints": [{"step": entry["step"], "score": entry["score"]} for entry in history],
        }
        write_json(self.run.get_done_file(index), record)
