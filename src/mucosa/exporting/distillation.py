"""Distils an ensemble into one small student, on frames that need no labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from mucosa.artifacts.job_lifecycle import JobDirectory
from mucosa.artifacts.model_metadata import Calibration
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.dataset import Frame
from mucosa.data.perceptual_hash import stack_hashes
from mucosa.data.provenance import TrainingProvenance
from mucosa.data.splits import Indices
from mucosa.data.unlabelled_dataset import PackOptions, UnlabelledDataset, pack_unlabelled_dataset
from mucosa.errors import InputError
from mucosa.exporting.onnx_export import write_verified_graph
from mucosa.exporting.pseudo_labels import PseudoLabelDataset
from mucosa.exporting.quantization import write_quantized_graph
from mucosa.exporting.verification import compute_agreement, measure_latency_ms
from mucosa.inference.onnx_backend import load_onnx_predictor
from mucosa.inference.predictor import Predictor
from mucosa.models.builder import ModelSpec, UserModule
from mucosa.models.device import DeviceConfig
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.registry import create_training_builder
from mucosa.models.torch_backend import build_feature_extractor, load_backend
from mucosa.recipes.schema import TrainRecipe
from mucosa.training.budget import TimeBudget, compute_max_steps
from mucosa.training.cache import TensorCache
from mucosa.training.data_loader import DataLoader
from mucosa.training.distributed import DistributedContext
from mucosa.training.loop import run_loop
from mucosa.training.plan import make_preprocessing
from mucosa.training.state import TrainingState
from mucosa.training.supervised import SupervisedJob
from mucosa.training.warm_start import warm_start_from_run
from mucosa.utils.progress import log_message

_MIN_FRAME_COUNT = 20
_MIN_BLOCK_COUNT = 20  # of related frames, a tenth of which are held out
_MAX_HOLDOUT_COUNT = 150
_LATENCY_FRAME_COUNT = 30
_MAX_LABELLING_FRACTION = 0.4  # of the time budget
_EXPORT_S = 60
_MAX_QUANTIZATION_LOSS = 0.005  # of agreement


class Distillation:
    """The constructor raises if the student or the teacher cannot be built, before anything is written."""

    def __init__(
        self,
        teacher_run: RunDirectory,
        teacher_module: UserModule | None,
        recipe: TrainRecipe,
        encoder: EncoderSpec,
        seed: int,
        device: str | None,
    ) -> None:
        self._recipe, self._seed = recipe, seed
        self._distributed = DistributedContext(DeviceConfig.detect(device, recipe.precision))
        if self._distributed.world_size > 1:
            raise InputError("Distillation runs in one process.\nStart it without torchrun or srun.")
        teacher = teacher_run.metadata
        builder = create_training_builder(ModelSpec(encoder, recipe, teacher.task, len(teacher.classes.names), seed))
        self._trunk, self._student = builder.trunk, builder.build_member([seed])
        if not self._student.supports_onnx:
            raise InputError(f'A student with head="{recipe.head}" cannot be exported.\nSet head=dense.')
        self._teacher = Predictor(teacher, load_backend(teacher_run, device, teacher_module))
        if encoder.architecture == teacher.architecture and teacher.output_type == builder.output_type:
            warm_start_from_run(self._trunk, self._student, encoder.architecture, teacher_run)
        self._provenance = TrainingProvenance.read(teacher_run.path) | encoder.provenance
        self._metadata = teacher.model_copy(
            update={
                "kind": "export",
                "output_type": builder.output_type,
                "members": ("student",),
                "preprocessing": make_preprocessing(recipe, is_training=False),
                # The teacher's calibration and operating points were fitted to the teacher's scores.
                "calibration": Calibration(),
                "operating_points": (),
                "student": recipe.model_dump(mode="json") | {"encoder": encoder.name},
            }
        )

    def export(
        self, job_directory: JobDirectory, image_frames: Sequence[Frame], videos: Sequence[Frame], budget: TimeBudget
    ) -> None:
        target, cache_directory = RunDirectory(job_directory.path), job_directory.cache_directory
        with job_directory.release_on_input_error():
            frames = self._pack_frames(cache_directory, image_frames, videos)
        dataset = PseudoLabelDataset(frames, TensorCache(cache_directory / "answers", math.inf), self._recipe.size)
        train_indices, holdout_indices = _split_frames(frames, self._seed)
        checkpoint_file = cache_directory / "checkpoint.safetensors"
        if not checkpoint_file.is_file():
            min_count = len(holdout_indices) + self._recipe.batch
            for count, _ in enumerate(dataset.generate_labels(self._teacher, [*holdout_indices, *train_indices]), 1):
                if count >= min_count and budget.has_used(_MAX_LABELLING_FRACTION):
                    break
        train_indices = np.array([index for index in train_indices if dataset.has_label(index)])
        log_message(f"Distilling on {len(train_indices):,} frames, with {len(holdout_indices):,} held out.")
        self._train_student(dataset, train_indices, checkpoint_file, budget)
        checks = self._write_graph(target, dataset, holdout_indices) | {"distilled_on": len(train_indices)}
        self._provenance.with_unlabelled(frames.hashes[train_indices]).write(target.path)
        target.write_metadata(self._metadata.model_copy(update={"checks": checks}))

    def _pack_frames(
        self, directory: Path, image_frames: Sequence[Frame], videos: Sequence[Frame]
    ) -> UnlabelledDataset:
        recipe = self._recipe
        size = max(self._teacher.metadata.preprocessing.size, recipe.size)
        options = PackOptions(size, recipe.crop_to_view, True, recipe.cache_gb)
        frames = UnlabelledDataset.open(directory) or pack_unlabelled_dataset(
            image_frames, videos, stack_hashes([]), options, directory
        )
        if frames.errors:
            raise InputError(f"{frames.errors[0]}.\nReplace that file, or take it out of --data.")
        if len(frames) < _MIN_FRAME_COUNT:
            raise InputError(
                f"--data has {len(frames)} distinct frames, and distillation needs {_MIN_FRAME_COUNT}.\n"
                "Give more frames."
            )
        return frames

    def _train_student(
        self, dataset: PseudoLabelDataset, indices: Indices, checkpoint_file: Path, budget: TimeBudget
    ) -> None:
        recipe, distributed = self._recipe, self._distributed
        trunk, student = deepcopy((self._trunk, self._student))  # the originals stay in fp32 on the CPU, for ONNX
        job = SupervisedJob(
            {0: student},
            {0: indices},
            DataLoader(dataset, indices, self._metadata.classes, recipe, distributed, (self._seed,)),
            build_feature_extractor(trunk, distributed.device_config),
        )
        max_seconds = budget.allocate_s(min(_EXPORT_S, budget.total_s / 4))
        state = TrainingState(compute_max_steps(recipe, len(indices)), max_seconds)
        state = run_loop(job, recipe, state, distributed, checkpoint_file, title="Distilling")
        if state.stop_reason:
            raise InputError(
                f"Distillation stopped, because {state.stop_reason}.\n"
                "Export into a new directory with a lower --set lr."
            )
        self._student.load_state_dict(job.get_final_weights(0))

    def _write_graph(
        self, target: RunDirectory, dataset: PseudoLabelDataset, holdout_indices: Indices
    ) -> dict[str, Any]:
        """Write the int8 graph if it is faster and nearly as accurate, or else the fp32 one. Return its checks."""
        images = [dataset.frames[index] for index in holdout_indices[:_LATENCY_FRAME_COUNT]]
        fp32_file, int8_file = target.cache_directory / "fp32.onnx", target.cache_directory / "int8.onnx"
        difference = write_verified_graph(fp32_file, self._trunk, [self._student], self._metadata, images)
        write_quantized_graph(fp32_file, int8_file)

        def measure_graph(graph_file: Path) -> dict[str, float]:
            student = load_onnx_predictor(self._metadata, graph_file)
            agreements = [
                compute_agreement(findings, dataset.read_label(index), student.classes)
                for index, findings in dataset.predict(student, holdout_indices)
            ]
            return {"agreement": float(np.mean(agreements)), "latency_ms": measure_latency_ms(student, images)}

        fp32, int8 = measure_graph(fp32_file), measure_graph(int8_file)
        is_quantized = (
            int8["agreement"] >= fp32["agreement"] - _MAX_QUANTIZATION_LOSS and int8["latency_ms"] < fp32["latency_ms"]
        )
        (int8_file if is_quantized else fp32_file).replace(target.graph_file)
        checks = {"frames": len(holdout_indices), "largest_difference": difference, "quantised": is_quantized}
        return checks | (int8 if is_quantized else fp32)


def _split_frames(frames: UnlabelledDataset, seed: int) -> tuple[Indices, Indices]:
    """Return shuffled training and holdout indices. The holdout is whole sequences or, if they are few, long blocks."""
    blocks = frames.sequences
    if len(np.unique(blocks)) < _MIN_BLOCK_COUNT:
        blocks = np.arange(len(frames)) * _MIN_BLOCK_COUNT // len(frames)
    rng = np.random.default_rng(seed)
    block_ids = rng.permutation(np.unique(blocks))
    is_holdout = np.isin(blocks, block_ids[: len(block_ids) // 10])
    return rng.permutation(np.flatnonzero(~is_holdout)), rng.permutation(np.flatnonzero(is_holdout))[
        :_MAX_HOLDOUT_COUNT
    ]
