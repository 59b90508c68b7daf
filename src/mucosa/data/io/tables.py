"""CSV, TSV and workbook files, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import math
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from pathlib import Path

from mucosa.data.io.xml import Element, parse_xml
from mucosa.data.naming import is_split_name, parse_split_name
from mucosa.errors import InputError
from mucosa.utils import limits
from mucosa.utils.io import unescape_cell
from mucosa.utils.text import normalize_name

# For each role, the patterns of the normalized headers that have it, in order of preference.
_ID = "(id|no|nr|num|number|code|name|identifier|ref|key|index|idx|uid|uuid|hash|initials|pseudonym)"
COLUMN_ROLES = {
    "file": "file filename filepath imagepath imagefile imagename imagefilename framename framepath framefile imgname "
    "imgpath image img path [a-z]+image(path|file|name) imageid frame name videofile sopinstanceuid id",
    "label": "label classname findingclass class finding diagnosis category classification target groundtruth labels "
    "findings classlabel truelabel (label|finding|class|diagnosis)1 choice",
    "centre": f"(centre|center) (centre|center){_ID} site hospital (site|hospital|institution|clinic){_ID}?",
    "patient": f"patient patientid subject subjectid case caseid (anon|anonymous|anonymi[sz]ed|pseudo|study|unique)?"
    f"(patients?|patienten|paciente|pat|subject|subj|participant|person|case){_ID}?{_ID}? "
    f"{_ID}(of|du|de)?(patient|paciente|subject|case) pt{_ID}? pid mrn (medicalrecord|nhs|chart|fall){_ID} pseudonym "
    "(患者|病人|환자)(id|番号|编号|번호)?",
    "video": f"video videoid videoname videofile sequence (unique)?(video|vid|clip|sequence|seq){_ID}? "
    f"(exam|examination|procedure|accession){_ID} studyid studyinstanceuid",
    "fold": f"fold splitindex split subset fold{_ID}",
    "mask": "mask maskpath maskfile maskname maskfilename",
    "frame_number": "frame frame(number|no|nr|num|index|idx|id)",
    "start": "startframe firstframe",
    "end": "endframe lastframe",
    "lesion_id": "lesionid (unique|global)?(lesion|polyp|tumou?r)(id|ids|uid|uuid|identifier|no|nr|ref|key)",
    "fully_read": "fullyread",
    "group": "group",
    "score": "score probability prob lesionscore lesionprobability confidence",
    "prediction": "prediction predicted predictedlabel predictedclass pred",
}
_ROLE_PATTERNS = {role: [re.compile(word) for word in words.split()] for role, words in COLUMN_ROLES.items()}
# These headers name a patient or an examination only if the cells are numbers or codes that repeat.
_WEAK_GROUP_HEADER = re.compile(f"(exam|examination|study|procedure|record|recording){_ID}?|id")
_TEST_FLAG_HEADER = re.compile("(is|in)?(test|holdout|heldout)(set)?")
_HOSPITAL_NUMBER_HEADERS = {"hospitalno", "hospitalnumber", "hospitalid"}
_MAX_CENTRE_COUNT = 30
_FLAGS = {**dict.fromkeys(("1", "true", "yes", "y", "x"), True), **dict.fromkeys(("0", "false", "no", "n"), False)}
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ANATOMY_PATTERN = re.compile(
    r"(?i)colon\b|rectum|sigm|ca?ecum|ascending|descending|transverse|flexure|ileum|jejunum|duoden|stomach|antrum"
    r"|o?esophag|small (bowel|intestine)"
)
_MAX_TITLE_ROWS = 30
_PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "null", "-", "\N{EN DASH}", "\N{EM DASH}", "?"}
_PLACEHOLDERS |= {"#div/0!", "#value!", "#ref!", "#name?"}
_TOTAL_TITLES = {"total", "totals", "sum", "grand total"}

type Grid = list[list[str]]
type _CellRange = tuple[tuple[int, int], tuple[int, int]]  # (row, column) of the first and of the last cell


@dataclass(frozen=True)
class Sheet:
    name: str  # empty for a text file
    grid: Grid


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, str]  # by header, as written; missing values are omitted
    roles: dict[str, str]
    placeholders: dict[str, str] = field(default_factory=dict)  # the cells that hold `NA`, `-` and the like

    def get(self, role: str) -> str | None:
        return self.cells.get(self.roles.get(role, ""))


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    roles: dict[str, str]  # role -> header
    rows: list[Row]
    sheet_name: str = ""
    split_column: str | None = None  # a column, under any header, whose values are all split names, or that flags tests

    def get_split(self, row: Row) -> str | None:
        cell = row.cells.get(self.split_column or "", "")
        return "test" if parse_flag(cell) else parse_split_name(cell)

    def find_column(self, name: str) -> str | None:
        return next((title for title in self.header if normalize_header(title) == normalize_header(name)), None)

    def get_location(self, row: Row) -> str:
        return f"{self.path.name} line {row.line}"

    def parse_number(self, row: Row, column: str) -> float:
        """Parse a finite number, with a decimal point or comma, or in per cent."""
        text = normalize_name(row.cells.get(column, ""))
        try:
            value = float(text.removesuffix("%").replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{self.path} line {row.line}: {column} is {text!r}, not a number.\nCorrect that cell.")
        return value / 100 if text.endswith("%") else value


def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(header))


def parse_integer(cell: str) -> int | None:
    """Parse `1200`, `1,200`, `1 200` or `1.2E+03`. Return None for anything else, such as the ambiguous `1.200`."""
    text = normalize_name(cell)
    if re.fullmatch(r"[0-9]{1,12}|[0-9]{1,3}([ ,'][0-9]{3}){1,3}", text):
        return int(re.sub("[ ,']", "", text))
    is_decimal = re.fullmatch(r"[0-9]{1,12}[.,]0{1,2}|[0-9](\.[0-9]{1,12})?e\+[0-9]{1,2}", text)
    return int(value) if is_decimal and (value := float(text.replace(",", "."))).is_integer() else None


@lru_cache(maxsize=256)
def parse_flag(cell: str) -> bool | None:
    """Parse 0 or 1, yes or no, or a tick. Return None for anything else."""
    number = parse_integer(cell)
    return _FLAGS.get(normalize_name(cell) if number is None else str(number))


def read_table(path: Path, accepts_roles: Callable[[dict[str, str]], bool]) -> Table | None:
    """Read the first sheet that has a header whose roles pass `accepts_roles`."""
    return next(parse_tables(path, read_sheets(path), accepts_roles), None)


def parse_tables(
    path: Path, sheets: Iterable[Sheet], accepts_roles: Callable[[dict[str, str]], bool]
) -> Iterator[Table]:
    """Yield a table for each sheet that has an accepted header. Titles above the header and empty rows are skipped."""
    for sheet in sheets:
        for header_index, header in enumerate(sheet.grid[:_MAX_TITLE_ROWS]):
            if len(set(map(normalize_header, header)) - {""}) >= 2 and accepts_roles(roles := find_roles(header)):
                yield _build_table(path, sheet, header_index, roles)
                break


def find_roles(header: Collection[str]) -> dict[str, str]:
    """Return the title of the column that has each role."""
    # A remark in brackets, as in `Patient ID (anonymised)`, does not change the role.
    titles = {normalize_header(re.sub(r"(?<=.)[(\[].*", "", title[:200])): title for title in header}
    titles |= {normalize_header(title): title for title in header}
    roles = {}
    for role, patterns in _ROLE_PATTERNS.items():
        matches = (title for pattern in patterns for name, title in titles.items() if pattern.fullmatch(name))
        if title := next(matches, None):
            roles[role] = title
    return roles


def _build_table(path: Path, sheet: Sheet, header_index: int, roles: dict[str, str]) -> Table:
    header = sheet.grid[header_index]
    normalized_header = list(map(normalize_header, header))
    for title in roles.values():
        if normalized_header.count(normalize_header(title)) > 1:
            raise InputError(f"{path} has two columns named {title!r}.\nRename or delete one.")
    rows = []
    for line, values in enumerate(sheet.grid[header_index + 1 :], header_index + 2):
        cells = {title: value for title, value in zip(header, values, strict=False) if title and value}
        placeholders = {title: value for title, value in cells.items() if value.casefold() in _PLACEHOLDERS}
        for title in placeholders:
            del cells[title]
        if cells and values != header:
            rows.append(Row(line, cells, roles, placeholders))
    if rows and next(iter(rows[-1].cells.values())).casefold().rstrip(":") in _TOTAL_TITLES:
        rows.pop()
    titles = [title for title in header if title]
    _correct_roles(roles, titles, rows)
    split_column = next((title for title in titles if _is_split_column(title, rows)), None)
    return Table(path, titles, roles, rows, sheet.name, split_column)


def _correct_roles(roles: dict[str, str], titles: list[str], rows: list[Row]) -> None:
    """Settle by the cells the roles that a header leaves open."""
    centre_header = normalize_header(roles.get("centre", ""))
    centres = {row.get("centre") or "" for row in rows} - {""}
    if centre_header == "site" and any(map(_ANATOMY_PATTERN.search, centres)):  # the position in the gut
        del roles["centre"]
    # A hospital number is the number of a patient's record, unless it counts a few hospitals.
    has_record_numbers = len(centres) > _MAX_CENTRE_COUNT or any(re.search("[0-9]{4}", name) for name in centres)
    if centre_header in _HOSPITAL_NUMBER_HEADERS and has_record_numbers and "patient" not in roles:
        roles["patient"] = roles.pop("centre")
    for title in titles if "file" in roles and not roles.keys() & {"patient", "video"} else []:
        is_candidate = title not in roles.values() and _WEAK_GROUP_HEADER.fullmatch(normalize_header(title))
        if is_candidate and _holds_group_codes(title, rows):
            roles.setdefault("patient", title)


def _holds_group_codes(title: str, rows: list[Row]) -> bool:
    """Return whether the column gives each file one code that other files share, and that is not a class number."""
    codes = {row.cells.get(title, "") for row in rows}
    file_count, label_count = (len({row.get(role) for row in rows}) for role in ("file", "label"))
    file_pair_count, label_pair_count = (
        len({(row.cells.get(title), row.get(role)) for row in rows}) for role in ("file", "label")
    )
    is_class_number = len(codes) == label_pair_count == label_count
    are_codes = all(re.search("[0-9]", code) for code in codes)
    return are_codes and 2 < len(codes) < file_count == file_pair_count and not is_class_number


def _is_split_column(title: str, rows: list[Row]) -> bool:
    cells = {row.cells[title] for row in rows if title in row.cells}
    if _TEST_FLAG_HEADER.fullmatch(normalize_header(title)) and any(map(parse_flag, cells)):
        return all(parse_flag(cell) is not None for cell in cells)
    return all(map(parse_split_name, cells)) and any(map(is_split_name, cells))


def read_sheets(path: Path) -> Iterator[Sheet]:
    """Yield the cells of every sheet, as trimmed text."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.\nCheck the path.")
    limits.check_file_size(path, limits.MAX_TABLE_BYTES)
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        yield from _read_workbook(path)
    else:
        yield Sheet("", _read_delimited_text(path))


def _format_cell(cell: object) -> str:
    # Spreadsheets and data frames turn fold 2 into 2.0.
    text = str(cell).strip().strip("\ufeff\u200b")
    return text.removesuffix(".0") if text.endswith(".0") and text[:-2].isdigit() else unescape_cell(text)


def _read_delimited_text(path: Path) -> Grid:
    try:
        text = path.read_text(encoding="utf-8-sig")
        # The separator that splits the most lines. A comma comes last, since it may be a decimal mark.
        sample = text[:65536].splitlines()[:200]
        separator = max("\t;|,", key=lambda mark: sum(len(row) > 1 for row in csv.reader(sample, delimiter=mark)))
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        return [list(map(_format_cell, row)) for row in rows]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as a table ({error}).\nSave it as CSV UTF-8, or as xlsx.") from error


def _read_workbook(path: Path) -> Iterator[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    ods_ranges = None  # calamine cannot list the merged cells of ODS files
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                unpacked_size = sum(entry.file_size for entry in archive.infolist())
                limits.check_file_size(path, limits.MAX_TABLE_BYTES, unpacked_size)
                for name in archive.namelist():
                    if name.startswith("xl/worksheets/"):
                        _check_sheet_extent(path, archive.read(name))
                    elif name == "content.xml":
                        ods_ranges = _find_ods_merged_cells(archive.read(name), path)
        with CalamineWorkbook.from_path(path) as workbook:
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=ods_ranges is None)
                grid = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
                ranges = sheet.merged_cell_ranges if ods_ranges is None else ods_ranges.get(name)
                _fill_merged_cells(grid, ranges or [])
                yield Sheet(name, grid)
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}).\nSave it again, or as CSV UTF-8.") from error


def _find_ods_merged_cells(content: bytes, path: Path) -> dict[str, list[_CellRange]]:
    """Return the ranges that span several rows, by sheet name."""

    def get_count(element: Element, name: str) -> int:
        text = element.get(f"{_ODS_TABLE}number-{name}", "")
        return int(text) if re.fullmatch("[0-9]{1,9}", text) else 1

    ranges: dict[str, list[_CellRange]] = {}
    if not re.search(rb"""number-rows-spanned=["'](?!1["'])""", content):
        return ranges
    for sheet in parse_xml(content, path).iter(f"{_ODS_TABLE}table"):
        sheet_ranges = ranges[sheet.get(f"{_ODS_TABLE}name", "")] = []
        top = 0
        for row in sheet.iter(f"{_ODS_TABLE}table-row"):
            column = 0
            for cell in row:
                if (row_count := get_count(cell, "rows-spanned")) > 1:
                    sheet_ranges.append(((top, column), (top + row_count - 1, column)))
                column += get_count(cell, "columns-repeated")
            top += get_count(row, "rows-repeated")
    return ranges


def _fill_merged_cells(grid: Grid, ranges: Iterable[_CellRange]) -> None:
    """Copy the value of each merged range, which only its first cell stores, to every row of the range."""
    next_free_rows: dict[int, int] = {}  # by column; overlapping ranges must not make the work quadratic
    for (top, column), (bottom, _) in sorted(ranges):
        if top < len(grid) and column < len(grid[top]):
            for row in grid[max(top + 1, next_free_rows.get(column, 0)) : bottom + 1]:
                row[column] = grid[top][column]
            next_free_rows[column] = max(bottom + 1, next_free_rows.get(column, 0))


def _check_sheet_extent(path: Path, sheet: bytes) -> None:
    """A sheet is read as one rectangle, so a single far cell in a small file can exhaust the memory."""
    row_count = column_count = 0
    for cell in re.finditer(rb'[<:]c r="([A-Z]{1,3})([0-9]{1,9})"[^>/]*>', sheet):
        column = reduce(lambda total, letter: 26 * total + letter - 64, cell[1], 0)
        row_count, column_count = max(row_count, int(cell[2])), max(column_count, column)
        if row_count * column_count > limits.MAX_SHEET_CELLS:
            raise InputError(
                f"A sheet of {path} reaches {(cell[1] + cell[2]).decode()}, and the limit is "
                f"{limits.MAX_SHEET_CELLS:,} cells.\nDelete any stray cell, or save the table as CSV UTF-8."
            )
