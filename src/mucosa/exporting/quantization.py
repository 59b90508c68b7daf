"""Int8 quantization of an ONNX graph."""

from __future__ import annotations

import logging
from pathlib import Path

from mucosa.utils.io import atomic_write


def write_quantized_graph(source: Path, path: Path) -> None:
    """Quantize weights to int8 and activations dynamically, which suits a transformer's outliers."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]
    logging.disable(logging.WARNING)
    try:
        with atomic_write(path) as temporary_path:
            # Seven-bit weights cannot overflow on processors without VNNI, so the file gives one result everywhere.
            quantize_dynamic(
                model, temporary_path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
            )
    finally:
        logging.disable(logging.NOTSET)
