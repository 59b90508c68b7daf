"""Train, fuse and truthfully score lesion detectors for endoscopy."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Read once, when PyTorch loads. By default its idle threads spin for milliseconds, on the cores that decoding needs.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

_MODULE_BY_NAME = {
    "InputError": "errors",
    "compare": "api.compare",
    "demo": "api.demo",
    "edcp": "metrics.embeddings",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "fuse_boxes": "inference.fusion",
    "inspect": "api.inspect",
    "load": "api.load",
    "predict": "api.predict",
    "pretrain": "api.pretrain",
    "train": "api.train",
    "vote_masks": "inference.fusion",
}

if TYPE_CHECKING:
    from mucosa.api.compare import compare as compare
    from mucosa.api.demo import demo as demo
    from mucosa.api.evaluate import evaluate as evaluate
    from mucosa.api.export import export as export
    from mucosa.api.inspect import inspect as inspect
    from mucosa.api.load import load as load
    from mucosa.api.predict import predict as predict
    from mucosa.api.pretrain import pretrain as pretrain
    from mucosa.api.train import train as train
    from mucosa.errors import InputError as InputError
    from mucosa.inference.fusion import fuse_boxes as fuse_boxes
    from mucosa.inference.fusion import vote_masks as vote_masks
    from mucosa.metrics.embeddings import edcp as edcp
else:
    __all__ = list(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        """Import a public name on first use, so that `import mucosa` stays fast."""
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'mucosa' has no attribute {name!r}")
        return getattr(import_module(f"mucosa.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
