"""The COCO format, limited to the fields that labels and results need."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from mucosa.data.dataset import Shape
from mucosa.structures.boxes import BoxXYWH
from mucosa.utils import limits

type Id = int | str
type Polygon = Annotated[tuple[FiniteFloat, ...], Field(max_length=2 * limits.MAX_POLYGON_POINTS)]


class CocoRle(BaseModel):
    size: tuple[int, int]
    counts: Annotated[str, Field(pattern=r"^[0-o]*$")] | list[NonNegativeInt]


class CocoAnnotation(BaseModel):
    image_id: Id
    category_id: Id = 1
    bbox: BoxXYWH | tuple[()] | None = None
    segmentation: list[Polygon] | CocoRle | None = None
    score: FiniteFloat = 1
    reported: bool | None = None  # in Mucosa's results: whether the box passes the operating point
    iscrowd: bool | None = None
    track_id: Id | None = None
    attributes: object = None  # CVAT writes them for every annotation

    def to_shape(self, label: str) -> Shape | None:
        """Return the geometry, or None if there is neither a box nor an outline."""
        rle = self.segmentation.model_dump() if isinstance(self.segmentation, CocoRle) else None
        outlines = self.segmentation if isinstance(self.segmentation, list) else []
        polygons = tuple(points for points in outlines if len(points) >= 6 and len(points) % 2 == 0)
        if self.bbox:
            x, y, width, height = self.bbox
            return Shape(label, (x, y, x + width, y + height), polygons, rle)
        return Shape(label, (), polygons, rle) if polygons or rle else None


class CocoImage(BaseModel, extra="allow"):  # further fields may name the patient or the video
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class CocoCategory(BaseModel):
    id: Id
    name: str


class CocoFile(BaseModel):
    images: list[CocoImage] = []
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory] = []
