"""Table rows that identify a frame by its video and its number, as in Galar's one table per video."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.tables import Row, Table, parse_integer
from mucosa.data.layouts.context import LayoutContext
from mucosa.data.naming import get_directory_kind

_LAST_NUMBER = re.compile(r"([0-9]{1,9})[^0-9]*$")
_TABLE_SUFFIX = re.compile(r"[ _-](labels?|annotations?|boxes|gt)$", re.IGNORECASE)


def find_numbered_tables(tables: Sequence[Table], context: LayoutContext) -> set[Path]:
    """Return the paths of the tables whose rows give frame numbers of videos, and not file names."""
    candidates = [
        table
        for table in tables
        if "frame_number" in table.roles
        and table.roles.get("file")
        in (None, table.roles["frame_number"], table.roles.get("video"), table.find_column("id"))
        and 2 * sum(parse_integer(row.get("frame_number") or "") is not None for row in table.rows) > len(table.rows)
    ]
    headers = set()
    for table in candidates:
        for name in {_get_video_name(table, row) for row in table.rows}:
            for video in context.source.video_index.find(name, table.path.parent):
                # `images.csv` beside `images/` is an ordinary table.
                if "video" in table.roles or video.is_file() or get_directory_kind(video.name) != "generic":
                    headers.add(tuple(table.header))
    # Only some videos of a large data set may have been downloaded.
    return {table.path for table in candidates if tuple(table.header) in headers}


def locate_numbered_rows(table: Table, context: LayoutContext) -> Iterator[tuple[Row, Frame]]:
    """Yield each row with its frame. A video file counts from 0; an image has the last number of its name."""
    frames_by_video: dict[str, dict[int, Frame]] = {}
    for row in table.rows:
        name, number = _get_video_name(table, row), row.get("frame_number") or ""
        if name not in frames_by_video:
            frames_by_video[name] = _index_frames(name, table, context)
        if (index := parse_integer(number)) is not None and (frame := frames_by_video[name].get(index)):
            yield row, frame
        else:
            message = "{n} rows name a frame that does not exist, and are excluded. Add the frames or delete the rows."
            context.problems.add("missing_image", message, f"{table.get_location(row)}: frame {number} of {name}")


def _get_video_name(table: Table, row: Row) -> str:
    return row.get("video") or _TABLE_SUFFIX.sub("", table.path.stem)


def _index_frames(name: str, table: Table, context: LayoutContext) -> dict[int, Frame]:
    videos = context.source.video_index.find(name, table.path.parent)
    if len(videos) > 1:
        message = "{n} tables name a video that is ambiguous. Give a `video` column with its path."
        context.problems.add("missing_video", message, f"{table.path.name}: {name}", fatal=True)
    frames = {}
    for frame in context.list_video_frames(videos[0]) if len(videos) == 1 else []:
        if frame.index is not None:
            frames[frame.index] = frame
        elif match := _LAST_NUMBER.search(frame.path.stem):
            frames[int(match[1])] = frame
    return frames
