import pytest
import timm

from mucosa.models.encoders import families

_VIT = {"embed_dim": 32, "depth": 6, "num_heads": 2}
_NARROW_MODELS = {
    "vit_small_patch14_dinov2": _VIT,
    "vit_small_patch16_dinov3": _VIT,
    "deit_tiny_patch16_224": _VIT,
    "deit_tiny_distilled_patch16_224": _VIT,
    "beit_base_patch16_224": _VIT,
    "eva02_tiny_patch14_224": _VIT,
    "pvt_v2_b0": {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 20, 32)},
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": (2, 2, 2, 2)},
    "hiera_tiny_224": {"embed_dim": 8, "stages": (1, 2, 2, 1)},
    "hiera_small_abswin_256": {"embed_dim": 8, "stages": (1, 2, 2, 1)},
    "sam2_hiera_tiny": {"embed_dim": 8},
    "convnext_atto": {"dims": (8, 16, 24, 32), "depths": (1, 1, 1, 1)},
    "resnet18": {"layers": (1, 1, 1, 1), "channels": (8, 16, 24, 32)},
}


@pytest.fixture
def narrow_models(monkeypatch):
    """Make timm build the real architectures with few channels and blocks."""
    create_model = timm.create_model

    def create_narrow_model(name, **options):
        return create_model(name, **_NARROW_MODELS.get(name.partition(".")[0], {}) | options)

    monkeypatch.setattr(timm, "create_model", create_narrow_model)
    families.create_meta_model.cache_clear()
    yield
    families.create_meta_model.cache_clear()
