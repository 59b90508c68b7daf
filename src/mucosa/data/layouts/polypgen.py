"""PolypGen and EndoCV2021: one directory per centre, and sequences beside them."""

from __future__ import annotations

import re
from dataclasses import replace

from mucosa.data.dataset import LESION, Annotation, Frame
from mucosa.data.layouts import masks
from mucosa.data.layouts.box_text import parse_box_file
from mucosa.data.layouts.context import Layout, LayoutContext

_CENTRE_DIRECTORY = re.compile(r"/data_(C\d+)/", re.IGNORECASE)
_SEQUENCE_DIRECTORY = re.compile(r"/sequenceData/(positive|negativeOnly)/(seq[^/]+)/", re.IGNORECASE)
_CENTRE_IN_STEM = re.compile(r"(?:^|_)(C\d+)_")
_DUPLICATE_DIRECTORY = re.compile(r"/(imagesAll_positive|bbox_images?[^/]*)/", re.IGNORECASE)


def read_frames(context: LayoutContext) -> list[Frame]:
    tree = context.tree
    directories = (f"{directory.as_posix()}/" for directory in context.source.images_by_directory)
    if not any(_CENTRE_DIRECTORY.search(name) or _SEQUENCE_DIRECTORY.search(name) for name in directories):
        return []
    duplicates = [file for file in tree.images if _DUPLICATE_DIRECTORY.search(f"/{tree.get_relative_name(file)}")]
    for file in duplicates:
        message = "{n} images in imagesAll_positive or bbox_image repeat other directories, and are excluded."
        context.problems.add("repeated_folder", message, tree.get_relative_name(file))
    context.used_files.update(duplicates)
    annotations = {frame.path: frame.annotation for frame in masks.read_frames(context, set(duplicates))}
    box_files = {(file.parent.parent, masks.get_mask_stem(file)): file for file in tree.filter_by_suffix({".txt"})}

    frames = []
    for file in context.source.frame_images:
        centre, sequence = _CENTRE_DIRECTORY.search(file.as_posix()), _SEQUENCE_DIRECTORY.search(file.as_posix())
        if file in context.used_files or not (centre or sequence):
            continue
        annotation = annotations.get(file)
        if annotation is None and sequence and sequence[1].casefold() == "negativeonly":
            annotation = Annotation()
        if box_files and (box_file := box_files.get((file.parent.parent, masks.get_mask_stem(file)))):
            context.used_files.add(box_file)
            if annotation is None:
                with context.report_malformed(box_file):
                    shapes = [
                        replace(shape, label=LESION) for shape in parse_box_file(context.source.read_lines(box_file))
                    ]
                    annotation = Annotation(shapes=tuple(shapes), outlined=not shapes)
        centre = centre or _CENTRE_IN_STEM.search(file.stem)
        if annotation is not None:
            frame = Frame(tree.get_relative_name(file), file, annotation=annotation, withheld=not centre)
            frames.append(
                replace(frame, centre=centre[1].upper() if centre else "sequences", video=sequence and sequence[2])
            )
    context.reason = "the directories are named data_C<k> or sequenceData"
    return frames


LAYOUT = Layout(read_frames, "data_C<k>/images_C<k> beside masks_C<k>, or sequenceData/", reads_named_file=False)
