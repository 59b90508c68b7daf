"""The heads that map an encoder's feature maps to class logits or to a map of lesion logits."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from mucosa.models.base import Outputs

DETAIL_SCALE = 8  # the side of the image that a dense head takes, as a multiple of its finest feature map's
_UPSAMPLING = 4


class FeatureFusion(nn.Module):
    """Projects feature maps to `width` channels, and sums them at the resolution of the first."""

    def __init__(self, in_channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(channels, width) for channels in in_channels)

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        total, *others = (
            projection(feature_map.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for projection, feature_map in zip(self.projections, feature_maps, strict=True)
        )
        for other in others:
            total = total + _resize(other, total.shape[2:])
        return F.gelu(total)


class LinearHead(nn.Module):
    """Average pooling and one linear layer. Its heat is the class activation map (Zhou et al., 2016)."""

    def __init__(self, in_channels: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels[-1], class_count)

    def forward(self, feature_maps: Sequence[Tensor], image: Tensor | None) -> Outputs:
        patch_logits = self.linear(feature_maps[-1].permute(0, 2, 3, 1)).float()
        logits = patch_logits.mean(dim=(1, 2))
        activation = (patch_logits * (logits.softmax(dim=1) - 1 / logits.shape[1])[:, None, None]).sum(dim=3).relu()
        return {"logits": logits, "heat": activation / (activation.amax(dim=(1, 2), keepdim=True) + 1e-6)}


class AttentionHead(nn.Module):
    """Attention pooling over patches (Ilse et al., 2018). Its heat is the attention map."""

    QUERY_COUNT = 4

    def __init__(self, in_channels: Sequence[int], width: int, class_count: int) -> None:
        super().__init__()
        self.merge = FeatureFusion(in_channels, width)
        self.attend = nn.Linear(width, self.QUERY_COUNT)
        self.classify = nn.Sequential(
            nn.LayerNorm(width * self.QUERY_COUNT), nn.Linear(width * self.QUERY_COUNT, class_count)
        )

    def forward(self, feature_maps: Sequence[Tensor], image: Tensor | None) -> Outputs:
        fused = self.merge(feature_maps)
        patches = fused.flatten(2).transpose(1, 2)
        attention = self.attend(patches).transpose(1, 2).softmax(dim=2)
        heat = attention.float().mean(dim=1)
        heat = (heat / heat.amax(dim=1, keepdim=True)).unflatten(1, fused.shape[2:])
        return {"logits": self.classify((attention @ patches).flatten(1)).float(), "heat": heat}


def _build_conv_block(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.GELU())


def _resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if tuple(x.shape[2:]) == tuple(size) else F.interpolate(x, tuple(size), mode="bilinear")


class DenseHead(nn.Module):
    """Logits at four times the finest feature map's resolution: one for any lesion, then one per class if several."""

    DETAIL_CHANNELS = 16

    def __init__(self, in_channels: Sequence[int], width: int, class_count: int, detail: bool) -> None:
        super().__init__()
        channels = 1 if class_count == 1 else 1 + class_count
        self.merge = FeatureFusion(in_channels, width)
        self.context = nn.ModuleList(_build_conv_block(width) for _ in range(2))
        self.coarse = nn.Conv2d(width, channels, 1)
        nn.init.constant_(self.coarse.bias, -2)  # type: ignore[arg-type]  # a prior: most pixels are background
        self.unfold = nn.Conv2d(width, _UPSAMPLING**2 * (self.DETAIL_CHANNELS if detail else channels), 1)
        self.edges = nn.Conv2d(3, self.DETAIL_CHANNELS, 4, stride=2, padding=1) if detail else None
        self.refine = (
            nn.Sequential(
                nn.GELU(),
                nn.Conv2d(self.DETAIL_CHANNELS, self.DETAIL_CHANNELS, 3, padding=1),
                nn.GELU(),
                nn.Conv2d(self.DETAIL_CHANNELS, channels, 1),
            )
            if detail
            else None
        )

    def forward(self, feature_maps: Sequence[Tensor], image: Tensor | None) -> Outputs:
        fused = self.merge(feature_maps)
        for layer in self.context:
            fused = fused + layer(fused)
        upsampled = F.pixel_shuffle(self.unfold(fused), _UPSAMPLING)
        if self.edges and self.refine and image is not None:
            # Encoders differ in how they round a size that their stride does not divide.
            image = _resize(image, [DETAIL_SCALE * side for side in fused.shape[2:]])
            upsampled = self.refine(upsampled + self.edges(image))
        return {"map": F.interpolate(self.coarse(fused).float(), scale_factor=_UPSAMPLING, mode="bilinear") + upsampled}
