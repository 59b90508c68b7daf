"""torchvision's Mask R-CNN on a timm encoder with a feature pyramid."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from timm.layers.norm_act import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from mucosa.errors import InputError
from mucosa.models.base import Features, MemberModel, Outputs, Targets
from mucosa.models.builder import EnsembleBuilder, ModelSpec
from mucosa.models.checkpoint import fork_seeded_rng, read_checkpoint
from mucosa.models.device import DeviceConfig
from mucosa.models.trunk import Normalize, PixelTrunk
from mucosa.recipes.schema import TrainRecipe
from mucosa.structures.findings import Mask
from mucosa.structures.masks import find_regions

_REFERENCE_SIZE = 800  # the image size for which the anchor sizes are given
_ANCHOR_SIZES, _ANCHOR_RATIOS = (32, 64, 128, 256, 512), (0.5, 1.0, 2.0)
_FPN_CHANNELS, _BOX_FEATURES, _BOX_POOL_SIZE = 256, 1024, 7
_FPN_STRIDES = (4, 8, 16, 32)
_CLASS_SPECIFIC_LAYERS = ("box_predictor", "mask_fcn_logits")
_MIN_INSTANCE_AREA = 4


class FpnBackbone(nn.Module):
    out_channels = _FPN_CHANNELS

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.body = freeze_batch_norm_2d(encoder)
        # Detectron2 freezes the stem and the first stage.
        for name, parameter in self.body.named_parameters():
            parameter.requires_grad_(not name.startswith(("conv1", "layer1")))
        channels = [info["num_chs"] for info in encoder.feature_info][-len(_FPN_STRIDES) :]
        self.fpn = FeaturePyramidNetwork(channels, self.out_channels, LastLevelMaxPool())

    def _extract_levels(self, images: Tensor) -> list[Tensor]:
        # A transformer's blocks all have one stride, so their outputs are resampled to the pyramid's strides.
        levels = self.body.forward_intermediates(images, indices=len(_FPN_STRIDES), intermediates_only=True)
        sizes = [(images.shape[2] // stride, images.shape[3] // stride) for stride in _FPN_STRIDES]
        return [
            level if level.shape[2:] == size else F.interpolate(level, size, mode="bilinear")
            for level, size in zip(levels, sizes, strict=True)
        ]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        levels = self._extract_levels(images.contiguous(memory_format=torch.channels_last))
        return self.fpn(OrderedDict((str(index), level) for index, level in enumerate(levels)))


class _Autocast(nn.Module):
    """Runs the next base class under autocast. Box arithmetic stays in fp32, since bf16 rounds by whole pixels."""

    device_config = DeviceConfig(torch.device("cpu"), torch.float32)

    def forward(self, *inputs: Any) -> Any:
        with self.device_config.autocast():
            return tree_map_only(Tensor, Tensor.float, super().forward(*inputs))


class _Backbone(_Autocast, FpnBackbone): ...


class _RpnHead(_Autocast, RPNHead): ...  # type: ignore[misc]


class _BoxHead(_Autocast, TwoMLPHead): ...  # type: ignore[misc]


class _MaskHead(_Autocast, MaskRCNNHeads): ...  # type: ignore[misc]


class _MaskPredictor(_Autocast, MaskRCNNPredictor): ...  # type: ignore[misc]


class _NormalizingTransform(GeneralizedRCNNTransform):  # type: ignore[misc]
    """Only normalizes and pads: frames are already resized, and postprocessing pastes the masks."""

    def resize(self, image: Tensor, target: Outputs | None = None) -> tuple[Tensor, Outputs | None]:
        return image, target

    def postprocess(self, result: list[Outputs], *_: Any) -> list[Outputs]:
        return result


class MaskRcnnModel(MemberModel):
    output_type = "instances"
    supports_onnx = False

    def __init__(self, encoder: Any, recipe: TrainRecipe, class_count: int) -> None:
        super().__init__()
        anchor_sizes = [(max(8, round(size * recipe.size / _REFERENCE_SIZE)),) for size in _ANCHOR_SIZES]
        proposal_count = 2 * recipe.rois
        self.model = MaskRCNN(
            _Backbone(encoder),
            rpn_anchor_generator=AnchorGenerator(anchor_sizes, [_ANCHOR_RATIOS] * len(anchor_sizes)),
            rpn_head=_RpnHead(_FPN_CHANNELS, len(_ANCHOR_RATIOS)),
            rpn_pre_nms_top_n_train=min(2000, 2 * proposal_count),
            rpn_pre_nms_top_n_test=min(1000, proposal_count),
            rpn_post_nms_top_n_train=min(1000, proposal_count),
            rpn_post_nms_top_n_test=min(1000, proposal_count),
            box_head=_BoxHead(_FPN_CHANNELS * _BOX_POOL_SIZE**2, _BOX_FEATURES),
            box_predictor=FastRCNNPredictor(_BOX_FEATURES, class_count + 1),
            box_batch_size_per_image=recipe.rois,
            mask_head=_MaskHead(_FPN_CHANNELS, (_FPN_CHANNELS,) * 4, 1),
            mask_predictor=_MaskPredictor(_FPN_CHANNELS, _FPN_CHANNELS, class_count + 1),
        )
        config = encoder.pretrained_cfg
        self.model.transform = _NormalizingTransform(recipe.size, recipe.size, config["mean"], config["std"])

    def load_coco_weights(self, path: Path) -> None:
        """Load torchvision's COCO weights, except for the layers whose shape depends on the classes."""

        def is_shared(name: str) -> bool:
            return not any(layer in name for layer in _CLASS_SPECIFIC_LAYERS)

        weights = {name: tensor for name, tensor in read_checkpoint(path).items() if is_shared(name)}
        try:
            missing = list(filter(is_shared, self.model.load_state_dict(weights, strict=False).missing_keys))
        except RuntimeError as error:
            missing = [str(error)[:200]]
        if missing:
            raise InputError(
                f"detector_weights={path} lacks {missing[0]}.\nUse torchvision's maskrcnn_resnet50_fpn weights."
            )

    def move_to(self, device_config: DeviceConfig, *, frozen: bool) -> Self:
        for module in self.modules():
            if isinstance(module, _Autocast):
                module.device_config = device_config
        return device_config.move_module(self).train(not frozen)

    def get_encoder_parameters(self) -> Iterable[nn.Parameter]:
        return self.model.backbone.body.parameters()

    def forward(self, features: Features) -> Outputs:
        """Return the detections of a batch of one frame, since their number differs between frames."""
        (detections,) = self._run_model(features["pixels"])
        return {name: values[None] for name, values in (detections | {"masks": detections["masks"][:, 0]}).items()}

    def compute_loss(self, features: Features, targets: Targets) -> Tensor:
        assert targets.masks is not None and targets.image_sizes is not None
        images, instances = [], []
        for image, mask, (height, width) in zip(
            features["pixels"], targets.masks.cpu().numpy(), targets.image_sizes.tolist(), strict=True
        ):
            images.append(image[:height, :width])
            instances.append(_mask_to_instances(mask[:height, :width], image.device))
        # torchvision returns only the means over the batch.
        return torch.stack(list(self._run_model(images, instances).values())).sum().expand(len(images))

    def _run_model(self, images: Iterable[Tensor], instances: list[Outputs] | None = None) -> Any:
        scaled = [image.permute(2, 0, 1) / 255 for image in images]
        with torch.autocast(scaled[0].device.type, enabled=False):
            return self.model(scaled, instances)


def _mask_to_instances(mask: Mask, device: torch.device) -> Outputs:
    """Convert a mask's connected regions to torchvision's detection targets."""
    boxes, class_ids, masks = [], [], []
    for class_id in range(1, int(mask.max()) + 1):
        region_map, xyxy, areas = find_regions(mask == class_id)
        for region in np.flatnonzero(areas >= _MIN_INSTANCE_AREA):
            boxes.append(xyxy[region])
            class_ids.append(class_id)
            masks.append(region_map == region + 1)
    return {
        "boxes": torch.from_numpy(np.array(boxes, np.float32).reshape(-1, 4)).to(device),
        "labels": torch.tensor(class_ids, dtype=torch.int64, device=device),
        "masks": torch.from_numpy(np.array(masks, np.uint8).reshape(-1, *mask.shape)).to(device),
    }


class MaskRcnnBuilder(EnsembleBuilder):
    keeps_aspect_ratio = True
    output_type = "instances"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        with fork_seeded_rng([spec.seed]):
            self._encoder = spec.encoder.build(spec.recipe.size)
        if not hasattr(self._encoder, "forward_intermediates") or len(self._encoder.feature_info) < len(_FPN_STRIDES):
            raise InputError(
                f'head="mask_rcnn" needs {len(_FPN_STRIDES)} feature maps, which timm does not provide for '
                f"{spec.encoder.architecture}.\nChoose another encoder, or set head=dense."
            )
        self.trunk = PixelTrunk(Normalize(self._encoder.pretrained_cfg), [])

    def run_trial_pass(self, member: MemberModel, pixels: Tensor) -> Outputs:
        """Run only the backbone, on one frame: the rest does not depend on the encoder."""
        assert isinstance(member, MaskRcnnModel)
        images, _ = member.model.transform([pixels[0].permute(2, 0, 1) / 255])
        return member.model.backbone(images.tensors)

    def create_member(self) -> MaskRcnnModel:
        recipe = self.spec.recipe
        model = MaskRcnnModel(deepcopy(self._encoder), recipe, self.spec.class_count)
        if recipe.detector_weights:
            model.load_coco_weights(Path(recipe.detector_weights))
        return model
