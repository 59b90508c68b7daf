"""Initializes a network from the weights of a finished run."""

from __future__ import annotations

from torch import nn

from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.provenance import TrainingProvenance
from mucosa.errors import InputError
from mucosa.models.base import MemberModel
from mucosa.models.encoder_decoder import EncoderDecoder
from mucosa.models.loading import load_ensemble
from mucosa.models.trunk import Trunk


def warm_start_from_run(
    trunk: Trunk, member: MemberModel, architecture: str, source: RunDirectory
) -> TrainingProvenance:
    """Copy the encoder stages of `source`'s first member, and its head if that reads the same stages.

    Returns:
        The frames that shaped the copied weights, which the new model must never be scored on.
    """
    if architecture != source.metadata.architecture:
        raise InputError(
            f"{source.path} has the encoder {source.metadata.architecture}, so it cannot initialize {architecture}.\n"
            "Use the same encoder."
        )
    source_trunk, source_members = load_ensemble(source, [0])
    source_member = source_members[0]
    if not (isinstance(member, EncoderDecoder) and isinstance(source_member, EncoderDecoder)):
        raise InputError(
            f"{source.path} cannot initialize this model, since only heads on encoder stages can be copied.\n"
            "Use head=attention, linear or dense for both."
        )
    stages, source_stages = [*trunk.stages, *member.stages], [*source_trunk.stages, *source_member.stages]
    for stage, source_stage in zip(stages, source_stages, strict=False):
        # Position embeddings and biases are resampled for one input size, so each model keeps its own.
        shapes = _get_shapes(stage)
        weights = {name: tensor for name, tensor in source_stage.state_dict().items() if tensor.shape == shapes[name]}
        stage.load_state_dict(stage.state_dict() | weights)
    reads_same_stages = member.selector.stage_indices == source_member.selector.stage_indices
    if reads_same_stages and _get_shapes(member.head) == _get_shapes(source_member.head):
        member.head.load_state_dict(source_member.head.state_dict())
    return TrainingProvenance.read(source.path)


def _get_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
