"""The data layouts. To add one, write a module that defines `LAYOUT`, and list it here."""

from __future__ import annotations

from mucosa.data.layouts import (
    box_text,
    class_folders,
    coco,
    cvat,
    kvasir_boxes,
    label_studio,
    labelme,
    masks,
    polypgen,
    table,
    videos,
    voc,
    yolo,
)
from mucosa.data.layouts.context import Layout

LAYOUTS: dict[str, Layout] = {
    "polypgen": polypgen.LAYOUT,
    "table": table.LAYOUT,
    "masks": masks.LAYOUT,
    "coco": coco.LAYOUT,
    "yolo": yolo.LAYOUT,
    "voc": voc.LAYOUT,
    "labelme": labelme.LAYOUT,
    "cvat": cvat.LAYOUT,
    "labelstudio": label_studio.LAYOUT,
    "boxes": box_text.LAYOUT,
    "kvasir": kvasir_boxes.LAYOUT,
    "video": videos.LAYOUT,
    "folders": class_folders.LAYOUT,
}
