"""CVAT's XML 1.1, for images and for video tracks."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from mucosa.data.dataset import LESION, Frame, Shape
from mucosa.data.io.xml import Element, parse_number
from mucosa.data.layouts import geometry
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.records import FrameRecord, build_frames, make_size
from mucosa.data.naming import parse_split_name

_FRAME_NAME = re.compile(r"frame_([0-9]{1,9})", re.IGNORECASE)


def read_frames(context: LayoutContext) -> list[Frame]:
    records: list[FrameRecord] = []
    for path in context.tree.get_annotation_files({".xml"}):
        if (root := context.source.read_xml(path, "annotations")) is not None:
            context.used_files.add(path)
            with context.report_malformed(path):
                read_records = _read_images if root.find("image") is not None else _read_tracks
                records += read_records(root, path, context)
    context.reason = f"{len(context.used_files):,} XML files have an `annotations` root"
    return build_frames(records, context)


def _get_number(element: Element, name: str, default: str | None = None) -> float:
    return parse_number(element.get(name, default), name)


def _read_images(root: Element, path: Path, context: LayoutContext) -> Iterator[FrameRecord]:
    # A video task that is exported "for images" names frames that exist only inside the video.
    is_video_task = all(_FRAME_NAME.fullmatch(image.get("name", "")) for image in root.iterfind("image"))
    video = _find_video(root, path, context) if is_video_task and len(root.findall("meta//task")) < 2 else None
    video_task_ids = {
        task.findtext("id") for task in root.iterfind("meta//task") if task.findtext("mode") == "interpolation"
    }
    video_frames = dict(enumerate(context.list_video_frames(video))) if video else {}
    for image in root.iterfind("image"):
        name, subset = image.get("name", ""), image.get("subset", "")
        frame = video_frames.get(int(name.partition("_")[2])) if video else None
        frame = frame or context.find_image(name, path, context.tree.get_relative_name(path), [subset])
        if frame is None:
            continue
        frame = replace(frame, fold=parse_split_name(subset) or frame.fold or parse_split_name(path.stem))
        if frame.video is None and image.get("task_id", "") in video_task_ids:
            frame = replace(frame, video=f"task {image.get('task_id')}")
        record = FrameRecord(frame, size=make_size(_get_number(image, "height", "0"), _get_number(image, "width", "0")))
        for element in image:
            label = element.get("label") or LESION
            if element.tag == "tag":
                record.tags.append(label)
            elif shape := _parse_shape(element, label, record.size):
                record.shapes.append(shape)
            else:
                record.unsupported_types.append(str(element.tag))
        yield record


def _read_tracks(root: Element, path: Path, context: LayoutContext) -> list[FrameRecord]:
    tasks = root.findall("meta//tasks/task")
    if len(tasks) < 2:
        return _read_task(root.find("meta"), list(root), _list_numbered_frames(root, path, context), 0, path, context)
    elements_by_task = defaultdict(list)
    for element in (*root.iterfind("track"), *root.iterfind("tag")):
        elements_by_task[element.get("task_id")].append(element)
    if not elements_by_task.keys() <= {task.findtext("id") for task in tasks}:
        raise ValueError("a track or tag has no task_id; export each task, or use CVAT for images")
    records = []
    offsets: dict[str, int] = defaultdict(int)  # a project numbers the frames of each subset's tasks consecutively
    for task in tasks:
        subset = task.findtext("subset") or ""
        frames = _list_task_frames(task, offsets[subset], path, context)
        frames = {
            number: replace(frame, fold=parse_split_name(subset) or frame.fold) for number, frame in frames.items()
        }
        records += _read_task(task, elements_by_task[task.findtext("id")], frames, offsets[subset], path, context)
        offsets[subset] += _get_frame_range(task, 0).start + _get_step(task) * _get_metadata(task, "size", 0)
    return records


def _get_metadata(metadata: Element | None, name: str, default: int) -> int:
    text = None if metadata is None else metadata.findtext(f".//{name}")
    return int(parse_number(text, name)) if text else default


def _get_step(metadata: Element | None) -> int:
    text = None if metadata is None else metadata.findtext(".//frame_filter")
    match = re.search(r"step\s*=\s*([1-9][0-9]*)", text or "")
    return int(match[1]) if match else 1


def _get_frame_range(metadata: Element | None, last_number: int) -> range:
    """Return the frames of the video that a job or task covers. The others are unlabelled, not negatives."""
    start, stop = _get_metadata(metadata, "start_frame", 0), _get_metadata(metadata, "stop_frame", last_number)
    return range(start, stop + 1, _get_step(metadata))


def _list_task_frames(task: Element, offset: int, path: Path, context: LayoutContext) -> dict[int, Frame]:
    """Return the frames of one of a project's tasks, by their number in its video."""
    name = task.findtext("name") or ""
    for video_name in (task.findtext("source") or name, name):
        if len(videos := context.source.video_index.find(video_name, path.parent)) == 1 and videos[0].is_file():
            return dict(enumerate(context.list_video_frames(videos[0])))
    frames = {}
    for number in _get_frame_range(task, 0)[: len(context.source.frame_images)]:
        image_name = f"{task.findtext('subset') or 'default'}/frame_{offset + number:06d}"
        if len(images := context.source.frame_index.find(image_name, path.parent)) == 1:
            frames[number] = replace(context.make_frame(images[0]), video=f"task {task.findtext('id')}")
    if not frames:
        raise ValueError(f"neither the video of the task {name!r} nor its frame_NNNNNN images lie beside it")
    return frames


def _read_task(
    metadata: Element | None,
    elements: list[Element],
    frames: dict[int, Frame],
    offset: int,
    path: Path,
    context: LayoutContext,
) -> list[FrameRecord]:
    """Return a record for each annotated frame. `elements` give the keys of `frames` plus `offset`."""
    size = make_size(*(_get_metadata(metadata, f"original_size/{name}", 0) for name in ("height", "width")))
    annotated_range = _get_frame_range(metadata, max(frames, default=0))
    records = {
        offset + number: FrameRecord(frame, size=size) for number, frame in frames.items() if number in annotated_range
    }
    numbers = sorted(records)
    for element in elements:
        if element.tag == "track":
            _add_track(element, records, numbers, path, context)
        elif element.tag == "tag" and (record := records.get(int(_get_number(element, "frame")))):
            record.tags.append(element.get("label") or LESION)
    return list(records.values())


def _add_track(
    track: Element, records: dict[int, FrameRecord], numbers: list[int], path: Path, context: LayoutContext
) -> None:
    """Add the shapes of `track` to `records`, whose sorted keys are `numbers`."""
    elements = sorted(
        ((int(_get_number(element, "frame")), element) for element in track if element.tag != "attribute"),
        key=lambda entry: entry[0],
    )
    label = track.get("label") or LESION
    for index, (number, element) in enumerate(elements):
        if element.get("outside") == "1":  # the lesion is not visible from this frame until the next key frame
            continue
        if number not in records:
            message = "{n} shapes are on a frame that does not exist, and are excluded. Export all the frames."
            context.problems.add("missing_image", message, f"{context.tree.get_relative_name(path)}: frame {number}")
            continue
        shape = _parse_shape(element, label, records[number].size)
        if shape is None:
            records[number].unsupported_types.append(str(element.tag))
            continue
        shape = replace(shape, track_id=track.get("id"))
        records[number].shapes.append(shape)
        # CVAT exports every frame, but a file that is written for import may hold only the key frames.
        next_number, next_element = elements[min(index + 1, len(elements) - 1)]
        if next_number > number + 1:
            next_shape = _parse_shape(next_element, label, None) if element.tag == "box" else None
            for between in numbers[bisect_right(numbers, number) : bisect_left(numbers, next_number)]:
                weight = (between - number) / (next_number - number)
                records[between].shapes.append(_interpolate_box(shape, next_shape, weight))


def _interpolate_box(shape: Shape, next_shape: Shape | None, weight: float) -> Shape:
    if next_shape is None:
        return shape
    return replace(shape, box=tuple(a + weight * (b - a) for a, b in zip(shape.box, next_shape.box, strict=True)))


def _find_video(root: Element, path: Path, context: LayoutContext) -> Path | None:
    """Return the video that the file describes, unless its frames were exported beside it."""
    if any(directory.is_relative_to(path.parent / "images") for directory in context.source.images_by_directory):
        return None
    for name in (root.findtext("meta//source"), path.stem, root.findtext("meta//task/name"), path.parent.name):
        candidates = context.source.video_index.find(name or "", path.parent)
        videos = [video for video in candidates if video not in context.source.images_by_directory]
        if len(videos) == 1:
            return videos[0]
    videos = [video for video in context.tree.videos if video.is_relative_to(path.parent)]
    return videos[0] if len(videos) == 1 else None


def _list_numbered_frames(root: Element, path: Path, context: LayoutContext) -> dict[int, Frame]:
    if video := _find_video(root, path, context):
        frames = dict(enumerate(context.list_video_frames(video)))
    else:
        candidates: dict[Path, dict[int, Path]] = defaultdict(dict)
        named_directories = context.source.video_index.find(path.stem, path.parent)
        for directory, images in context.source.images_by_directory.items():
            if directory in named_directories or (not named_directories and directory.is_relative_to(path.parent)):
                for image in images:
                    if match := _FRAME_NAME.fullmatch(image.stem):
                        candidates[directory][int(match[1])] = image
        if len(candidates) > 1:
            raise ValueError("several directories hold frame_NNNNNN images; select one with --images DIR")
        frames = {
            number: replace(
                context.make_frame(image), video=context.tree.get_relative_name(directory) or directory.name
            )
            for directory, images_by_number in candidates.items()
            for number, image in images_by_number.items()
        }
    if not frames:
        raise ValueError("neither its video nor frame_NNNNNN images lie beside it")
    return frames


def _parse_shape(element: Element, label: str, size: tuple[int, int] | None) -> Shape | None:
    rotation = _get_number(element, "rotation", "0")
    match element.tag:
        case "box":
            corners = geometry.get_box_corners(*(_get_number(element, name) for name in ("xtl", "ytl", "xbr", "ybr")))
            return geometry.make_box(label, geometry.rotate_points(corners, rotation, corners.mean(axis=0)))
        case "polygon":
            coordinates = re.split("[;,]", element.get("points", ""))
            return geometry.make_polygon(label, [parse_number(text, "points") for text in coordinates])
        case "ellipse":
            x, y, x_radius, y_radius = (_get_number(element, name) for name in ("cx", "cy", "rx", "ry"))
            points = geometry.get_ellipse_points((x, y), (x_radius, y_radius))
            return geometry.make_polygon(label, geometry.rotate_points(points, rotation, (x, y)))
        case "mask":
            left, top, width, height = (int(_get_number(element, name)) for name in ("left", "top", "width", "height"))
            geometry.check_mask_size((height, width))
            run_lengths = [int(text) for text in element.get("rle", "").split(",")]  # row by row, background first
            if sum(run_lengths) != width * height or min(run_lengths) < 0:
                raise ValueError(f"the runs of a mask do not add up to its size {width}x{height}")
            patch = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(height, width)
            return geometry.make_mask_shape(label, patch, left, top, size or (0, 0))
    return None


LAYOUT = Layout(read_frames, "an XML file with `annotations` as its root", yields_to=("masks", "coco", "yolo"))
