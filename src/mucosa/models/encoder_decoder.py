"""Members that consist of an encoder's last stages and a small head."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import deepcopy

from torch import nn

from mucosa.artifacts.model_metadata import OutputType
from mucosa.errors import InputError
from mucosa.models.base import Features, MemberModel, Outputs
from mucosa.models.builder import EnsembleBuilder, ModelSpec
from mucosa.models.checkpoint import fork_seeded_rng
from mucosa.models.heads import AttentionHead, DenseHead, LinearHead
from mucosa.models.trunk import HIDDEN_STATE, FeatureSelector, Normalize, Trunk


class EncoderDecoder(MemberModel):
    def __init__(
        self,
        stages: Sequence[nn.Module],
        first_stage_index: int,
        selector: FeatureSelector,
        head: nn.Module,
        output_type: OutputType,
    ) -> None:
        super().__init__()
        self.stages, self.head = nn.ModuleList(stages), head
        self.first_stage_index, self.selector, self.output_type = first_stage_index, selector, output_type

    def forward(self, features: Features) -> Outputs:
        if len(self.stages):
            _, feature_maps = self.selector.run_stages(self.stages, self.first_stage_index, features[HIDDEN_STATE])
            features = features | feature_maps
        return self.head([features[str(index)] for index in self.selector.stage_indices], features.get("image"))

    def get_encoder_parameters(self) -> Iterable[nn.Parameter]:
        return self.stages.parameters()


class EncoderDecoderBuilder(EnsembleBuilder):
    """Splits the encoder into frozen stages, which all members share, and stages that each member tunes."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        recipe = spec.recipe
        self.output_type = "map" if recipe.head == "dense" else "logits"
        with fork_seeded_rng([spec.seed]):
            model = spec.encoder.build(recipe.size)
        adapter = spec.encoder.create_adapter(model)
        indices = tuple(sorted({adapter.get_stage_index(depth) for depth in recipe.taps}))
        standardize = recipe.head != "linear" or adapter.prefix_token_count > 0
        self._selector = FeatureSelector(indices, adapter.prefix_token_count, standardize)
        self._in_channels = [adapter.out_channels[index] for index in indices]
        self._stage_count = len(adapter.out_channels)
        frozen_stages, self._trainable_stages = adapter.split_stages(recipe.tuned, indices[-1])
        self.trunk = Trunk(
            Normalize(model.pretrained_cfg),
            frozen_stages,
            self._selector,
            returns_hidden_state=bool(self._trainable_stages),
            detail_stride=adapter.strides[indices[0]] if recipe.detail and recipe.head == "dense" else None,
        )

    def create_member(self) -> EncoderDecoder:
        recipe, class_count = self.spec.recipe, self.spec.class_count
        head: nn.Module
        if recipe.head == "dense":
            head = DenseHead(self._in_channels, recipe.width, class_count, recipe.detail)
        elif recipe.head == "attention":
            head = AttentionHead(self._in_channels, recipe.width, class_count)
        else:
            head = LinearHead(self._in_channels, class_count)
        stages = deepcopy(self._trainable_stages)
        return EncoderDecoder(stages, len(self.trunk.stages), self._selector, head, self.output_type)

    def check_trainable(self) -> None:
        recipe = self.spec.recipe
        if recipe.tuned and not self._trainable_stages:
            raise InputError(
                f"tuned={recipe.tuned:g} would tune no weight of {self.spec.encoder.architecture}: "
                f"taps={list(recipe.taps)} reads only the first {len(self.trunk.stages)} of its {self._stage_count} "
                "stages, and those are frozen.\nRaise tuned, add a deeper value to taps, or set tuned=0."
            )
        super().check_trainable()
