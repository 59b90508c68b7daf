"""Which columns of a label table define subgroups, such as sex or scope, and are safe to show in a report."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mucosa.data.dataset import Frame
from mucosa.data.naming import split_words
from mucosa.structures.findings import Classes
from mucosa.utils.text import normalize_name

_MAX_COLUMNS, _MAX_VALUES = 12, 12
_MAX_VALUE_LENGTH, _MAX_VALUE_WORDS = 32, 4
_MAX_NUMERIC_VALUES = 6  # a numeric column with more is split at its tertiles
_EXCLUDED_HEADER = re.compile(
    # Identifiers, people and free text.
    r"\b((first|last|sur|fore|full|nach|vor|user|patient)?name|nom|prenom|nombre|initials|ids?|uid|mrn|nhs|ssn|dob|"
    r"\w*birth\w*|born|geburt\w*|date|datum|time\w*|address|street|city|zip\w*|post(al)?(code)?|\w*phone|e?mail|"
    r"accession|insurance|record|serial|number|no|nr|doctor|physician|endoscopist|operator|nurse|annotator|reader|by|"
    r"notes?|comments?|remarks?|description|report|text|history|path|url|file\w*|index|unnamed|"
    # Parts of the label.
    r"[xy] ?(min|max|\d)?|(label|finding|class|diagnosis) ?\d)\b"
)
_IDENTIFYING_VALUE = re.compile(r"@|\d{6}|\d+[./-]\d+[./-]\d+|^(dr|prof|mr|mrs|ms)\b\.? ", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,5}([.,]\d{1,20})?")


def select_subgroup_columns(frames: Sequence[Frame], classes: Classes) -> dict[str, list[str | None]]:
    """Return each frame's subgroup, or None, for each column whose few short values recur among patients."""
    cells: dict[str, dict[int, str]] = defaultdict(dict)
    for row, frame in enumerate(frames):
        for header, cell in frame.attributes:
            cells[header][row] = cell
    class_names = {normalize_name(name) for name in classes.names}
    columns = {}
    for header, column in cells.items():
        if _EXCLUDED_HEADER.search(" ".join(split_words(header))) or normalize_name(header) in class_names:
            continue
        values = _assign_subgroups(list(column.values()))
        subgroup_count = len(set(values.values()))
        subjects = {(frames[row].centre, frames[row].patient or row) for row in column}
        if 2 <= subgroup_count <= min(_MAX_VALUES, len(subjects) / 2):
            columns[header] = [values[column[row]] if row in column else None for row in range(len(frames))]
        if len(columns) == _MAX_COLUMNS:
            break
    return columns


def _assign_subgroups(cells: list[str]) -> dict[str, str]:
    """Map each cell to its subgroup's name. Return nothing for free text or identifiers."""
    distinct_cells = set(cells)
    if len(distinct_cells) > _MAX_NUMERIC_VALUES and all(map(_NUMBER.fullmatch, distinct_cells)):
        numbers = {cell: float(cell.replace(",", ".")) for cell in distinct_cells}
        low, high = np.quantile([numbers[cell] for cell in cells], [1 / 3, 2 / 3], method="lower").tolist()
        names = [f"at most {low:g}", f"over {low:g}, at most {high:g}", f"over {high:g}"]
        return {cell: names[int(np.searchsorted([low, high], number))] for cell, number in numbers.items()}
    if any(
        len(cell) > _MAX_VALUE_LENGTH or len(cell.split()) > _MAX_VALUE_WORDS or _IDENTIFYING_VALUE.search(cell)
        for cell in distinct_cells
    ):
        return {}
    spellings: dict[str, str] = {}
    return {cell: spellings.setdefault(normalize_name(cell), cell) for cell in sorted(distinct_cells)}
