"""The largest input that is read. Anything larger is refused at once."""

from pathlib import Path

from mucosa.errors import InputError

MAX_IMAGE_PIXELS = 50_000_000  # an 8K frame has 33 million
MAX_TABLE_BYTES = 256 * 2**20  # a few million rows; a workbook counts unpacked
MAX_SHEET_CELLS = 20_000_000  # from a workbook's first cell to its farthest filled one
MAX_JSON_BYTES = 512 * 2**20
MAX_XML_BYTES = 128 * 2**20
MAX_XML_NODES = 3_000_000  # tags and attributes: about 250,000 of CVAT's boxes
MAX_YAML_BYTES = 2**20
MAX_DIRECTORY_DEPTH = 32
MAX_POLYGON_POINTS = 100_000
MAX_CLASSES = 254  # a mask's pixel is one byte


def check_file_size(path: Path, limit: int, size: int | None = None) -> None:
    size = path.stat().st_size if size is None else size
    if size > limit:
        raise InputError(f"{path} has {size >> 20:,} MB, and the limit is {limit >> 20} MB.\nSplit it into parts.")
