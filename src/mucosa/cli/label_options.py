"""The options of every command that reads labels."""

from pathlib import Path
from typing import Annotated

from mucosa.cli.options import make_option

Normal = Annotated[list[str] | None, make_option("A class that means no lesion. Repeatable.", "LABEL", "Labels")]
Groups = Annotated[str | None, make_option("Names each frame's patient or video.", "TABLE|REGEX", "Labels")]
LabelMap = Annotated[Path | None, make_option("Renames or ignores labels.", "FILE", "Labels")]
Layout = Annotated[
    str | None,
    make_option(
        "Where several fit: masks, table, coco, yolo, voc, labelme, cvat, labelstudio, boxes, video, polypgen "
        "or folders.",
        "NAME",
        "Labels",
    ),
]
Centre = Annotated[
    list[str] | None, make_option("The centre's name: one for all DATA, or one for each.", "NAME", "Labels")
]
Images = Annotated[list[Path] | None, make_option("The directory of images, where it is ambiguous.", "DIR", "Labels")]
Masks = Annotated[list[Path] | None, make_option("The directory of masks, where it is ambiguous.", "DIR", "Labels")]
