"""Plain vision transformers, such as ViT, DINOv2 and DeiT. Stage 0 is the patch embedding, and each block a stage."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mucosa.models.encoders.adapter import EncoderAdapter, resize_to_multiple


class ViTStem(nn.Module):
    """A vision transformer up to its first block. Images are first resized to a multiple of `size_multiple`."""

    def __init__(self, model: Any, size_multiple: int) -> None:
        super().__init__()
        model.blocks, model.norm, model.fc_norm, model.attn_pool = nn.Sequential(), nn.Identity(), nn.Identity(), None
        self.model, self.size_multiple = model, size_multiple

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_features(resize_to_multiple(images, self.size_multiple))


class ViTAdapter(EncoderAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.out_channels.insert(0, self.out_channels[0])
        self.strides.insert(0, self.strides[0])
        self.prefix_token_count = model.num_prefix_tokens
        self.stages = self.create_stages(model)

    @classmethod
    def get_model_options(cls, meta_model: Any, size: int | None) -> dict[str, Any]:
        return {"dynamic_img_size": True, "dynamic_img_pad": True} | ({"img_size": size} if size else {})

    def create_stages(self, model: Any) -> list[nn.Module]:
        blocks = list(model.blocks)
        # Stored runs of this family were trained on images padded to a multiple of the patch size, not resized.
        return [ViTStem(model, size_multiple=1), *blocks]
