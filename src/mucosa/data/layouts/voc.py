"""Pascal VOC: one XML file per image, beside it or in a twin directory."""

from __future__ import annotations

from dataclasses import replace

from mucosa.data.dataset import LESION, Frame, Shape
from mucosa.data.io.xml import Element, parse_number
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.records import FrameRecord, build_frames, make_size


def read_frames(context: LayoutContext) -> list[Frame]:
    # Files are paired by their own names, since the `filename` element is often stale.
    contents = {}
    for path in context.tree.get_annotation_files({".xml"}):
        if (root := context.source.read_xml(path, "annotation")) is not None:
            with context.report_malformed(path):
                contents[path] = [_parse_object(element) for element in root.iterfind("object")], _parse_size(root)
            context.used_files.add(path)
    context.reason = f"{len(contents):,} XML files have an `annotation` root"
    return build_frames(
        (FrameRecord(frame, *contents[path]) for path, frame in context.pair_with_frames(contents)), context
    )


def _parse_size(root: Element) -> tuple[int, int] | None:
    height, width = (
        parse_number((root.findtext(f"size/{name}") or "").strip() or "0", name) for name in ("height", "width")
    )
    return make_size(height, width)


def _parse_object(element: Element) -> Shape:
    # VOC counts pixels from 1, but labelImg, CVAT and Roboflow do not, so the values are used as they are.
    x0, y0, x1, y1 = (
        parse_number(element.findtext(f"bndbox/{name}"), name) for name in ("xmin", "ymin", "xmax", "ymax")
    )
    shape = Shape(
        (element.findtext("name") or "").strip() or LESION, (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))
    )
    track_id = element.findtext("unique_id") or element.findtext("trackid")
    return replace(shape, track_id=track_id) if track_id else shape


LAYOUT = Layout(
    read_frames,
    "one XML file per image, with `annotation` as its root",
    yields_to=("masks", "polypgen", "coco", "yolo"),
)
