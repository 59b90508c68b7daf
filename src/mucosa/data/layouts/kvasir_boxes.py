"""The boxes of Kvasir-SEG, Kvasir-Instrument and HyperKvasir: one JSON object with an entry for each image."""

from __future__ import annotations

from pydantic import BaseModel, FiniteFloat

from mucosa.data.dataset import LESION, Frame
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.geometry import make_box
from mucosa.data.layouts.records import FrameRecord, build_frames, make_size
from mucosa.utils.validation import validate_json


class _Box(BaseModel):
    label: str = LESION
    xmin: FiniteFloat
    ymin: FiniteFloat
    xmax: FiniteFloat
    ymax: FiniteFloat


class _Entry(BaseModel):
    height: int | None = None
    width: int | None = None
    bbox: list[_Box]


def read_frames(context: LayoutContext) -> list[Frame]:
    records = []
    for path in context.tree.get_annotation_files({".json"}):
        content = context.source.read_json(path)
        first_entry = next(iter(content.values()), None) if isinstance(content, dict) else None
        if not (isinstance(first_entry, dict) and first_entry.keys() >= {"bbox", "height", "width"}):
            continue
        context.used_files.add(path)
        with context.source.record_errors(path):
            for name, entry in validate_json(dict[str, _Entry], content, path).items():
                if frame := context.find_image(name, path, context.tree.get_relative_name(path)):
                    shapes = [make_box(box.label, (box.xmin, box.ymin, box.xmax, box.ymax)) for box in entry.bbox]
                    records.append(FrameRecord(frame, shapes, make_size(entry.height, entry.width)))
    context.reason = f"{len(context.used_files):,} JSON files give a `bbox` list for each image"
    return build_frames(records, context)


LAYOUT = Layout(
    read_frames,
    "a JSON object with `height`, `width` and a `bbox` list under the name of each image",
    yields_to=("masks", "coco", "yolo", "voc"),
    is_derived_from_masks=True,
)
