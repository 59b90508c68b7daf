"""The interface between a model and the rest of Mucosa."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor, nn

from mucosa.artifacts.model_metadata import OutputType
from mucosa.models.device import DeviceConfig
from mucosa.models.losses import classification_loss, segmentation_loss

type Features = dict[str, Tensor]  # the trunk's output; each tensor has a row per frame
type Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Targets:
    """The labels of a batch, on the device."""

    class_count: int
    class_probabilities: Tensor | None = None  # (batch, classes)
    is_lesion_class: Tensor | None = None  # (classes,), if the lesion-or-normal decision gets a loss of its own
    masks: Tensor | None = None  # (batch, height, width), uint8 class ids
    image_sizes: Tensor | None = None  # (batch, 2), the height and width of each frame before padding

    def select_rows(self, rows: Tensor) -> Targets:
        def select(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[rows]

        return replace(
            self,
            class_probabilities=select(self.class_probabilities),
            masks=select(self.masks),
            image_sizes=select(self.image_sizes),
        )


class MemberModel(nn.Module, ABC):
    """The trainable part of one ensemble member. The defaults suit `logits` and `map` outputs."""

    output_type: OutputType
    supports_onnx: ClassVar[bool] = True

    @abstractmethod
    def forward(self, features: Features) -> Outputs:
        """Return the arrays that `postprocess_outputs` expects for `output_type`, each with a row per frame."""

    @abstractmethod
    def get_encoder_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that learn at `encoder_lr`."""

    def get_no_decay_parameters(self) -> Sequence[nn.Parameter]:
        """Return the parameters, besides biases and norms, that get no weight decay."""
        return find_no_decay_parameters(self)

    def compute_loss(self, features: Features, targets: Targets) -> Tensor:
        """Return the loss of each frame."""
        outputs = self(features)
        if self.output_type == "logits":
            assert targets.class_probabilities is not None
            return classification_loss(outputs["logits"], targets.class_probabilities, targets.is_lesion_class)
        assert targets.masks is not None
        return segmentation_loss(outputs["map"], targets.masks, targets.class_count)

    def move_to(self, device_config: DeviceConfig, *, frozen: bool) -> Self:
        """Prepare the model for training on the device or, if `frozen`, for inference."""
        return device_config.move_module(self, frozen=frozen)


def find_no_decay_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that any submodule lists in timm's `no_weight_decay()`, such as position embeddings."""
    return [
        parameter
        for submodule in module.modules()
        if hasattr(submodule, "no_weight_decay")
        for name, parameter in submodule.named_parameters()
        if name in submodule.no_weight_decay()  # type: ignore[operator]
    ]
