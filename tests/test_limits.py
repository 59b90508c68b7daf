"""Input past a limit is refused at once, in little memory, and no input makes a command access anything outside."""

import json
import struct
import subprocess
import sys
import zipfile
import zlib

import openpyxl
import pytest
from factories import SMOKE_SETTINGS, make_class_dataset, write_images
from layout_factories import load_tree, make_voc

import mucosa

# One process reads every data set, since starting Python takes longer than a refusal.
MEMORY_CAPPED_PROGRAM = """
import json, pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from mucosa import InputError
from mucosa.data.loader import LabelOptions, load_dataset
errors = {}
for directory in pathlib.Path(sys.argv[1]).iterdir():
    try:
        load_dataset([directory], LabelOptions()).validate_and_select_labelled()
    except InputError as error:
        errors[directory.name] = str(error)
print(json.dumps(errors))
"""


def write_sparse_file(path, megabytes):
    with path.open("wb") as stream:
        stream.truncate(megabytes * 2**20)


def write_coco(directory, file_name="a.png", polygon=(1, 1, 9, 1, 9, 9)):
    annotations = [{"image_id": 1, "category_id": 1, "segmentation": [polygon]}]
    content = {"images": [{"id": 1, "file_name": file_name}], "categories": [{"id": 1, "name": "polyp"}]}
    (directory / "coco.json").write_text(json.dumps(content | {"annotations": annotations}))


def write_huge_image(directory):
    write_coco(directory)
    content = (directory / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + content[24:29]
    (directory / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def write_compressed_workbook(directory):
    with zipfile.ZipFile(directory / "labels.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(257 * 2**20))


def write_distant_cell(directory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["file", "label"])
    workbook.active.append(["a.png", "polyp"])
    workbook.active["XFD1048576"] = "x"
    workbook.save(directory / "labels.xlsx")


def write_huge_cvat_mask(directory):
    mask = '<mask rle="0, 9999800001" left="0" top="0" width="99999" height="99999"/>'
    (directory / "a.xml").write_text(f'<annotations><image name="a.png">{mask}</image></annotations>')


# By a part of the expected message.
OVERSIZED_INPUTS = {
    "50,000,000 pixels": write_huge_image,
    "limit is 256 MB": lambda directory: write_sparse_file(directory / "labels.csv", 257),
    "257 MB": write_compressed_workbook,
    "limit is 512 MB": lambda directory: write_sparse_file(directory / "coco.json", 513),
    "cannot be read as JSON": lambda directory: (directory / "coco.json").write_text('{"images": ' + "[" * 10**6),
    "at most 200000 items": lambda directory: write_coco(directory, polygon=[1, 2] * 100_001),
    "32 directories deep": lambda directory: write_images(directory, "deep/" * 33 + "b.png"),
    "20,000,000 cells": write_distant_cell,
    "limit is 128 MB": lambda directory: write_sparse_file(directory / "a.xml", 129),
    "tags and attributes": lambda directory: (directory / "a.xml").write_text("<a>" + "<b/>" * 4_000_000 + "</a>"),
    "cannot be read as XML": lambda directory: (directory / "a.xml").write_text("<a>" * 1000 + "</a>" * 1000),
    "99999x99999": write_huge_cvat_mask,
    "cannot be read as YAML": lambda directory: (directory / "data.yaml").write_text("names:\n" + "- " * 2000 + "a"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's data")
def test_load_dataset_refuses_oversized_input_under_a_memory_cap(tmp_path):
    for index, write_input in enumerate(OVERSIZED_INPUTS.values()):
        write_images(tmp_path / str(index), "a.png")
        write_input(tmp_path / str(index))
    process = subprocess.run([sys.executable, "-c", MEMORY_CAPPED_PROGRAM, tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    errors = json.loads(process.stdout)
    for index, message in enumerate(OVERSIZED_INPUTS):
        assert message in errors[str(index)]


def test_load_dataset_resolves_no_xml_entity(tmp_path):
    write_images(data := tmp_path / "data", "a.png")
    (other_file := tmp_path / "other.txt").write_text("content of another file")
    declaration = f'<!DOCTYPE annotation [<!ENTITY other SYSTEM "{other_file.as_uri()}">]>'
    (data / "a.xml").write_text(declaration + make_voc([1, 1, 9, 9], name="&other;"))
    with pytest.raises(mucosa.InputError, match="entities") as error:
        load_tree(data).validate_and_select_labelled()
    assert "content of another file" not in str(error.value)


@pytest.mark.parametrize("name", ["../../a.png", "/a.png", "..\\..\\a.png"])
def test_load_dataset_reads_no_image_outside_the_data(tmp_path, name):
    write_images(tmp_path, "a.png")
    (image,) = write_images(data := tmp_path / "deep/data", "a.png", first=1)
    write_coco(data, name)
    assert [(frame.id, frame.path, frame.labelled) for frame in load_tree(data).frames] == [("a.png", image, True)]


def test_no_command_opens_a_connection(tmp_path):
    program = f"""
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
import mucosa
settings = {{"encoder": "test_vit", "pretrained": False, "size": 32, "steps": 2, "batch": 4}}
mucosa.inspect("data", "inspection")
mucosa.pretrain("data", "encoder", settings=settings)
mucosa.train("data", "run", encoder="encoder", normal="clear", settings={SMOKE_SETTINGS} | {{"fold_count": 2}})
mucosa.predict("run", "other", "predictions")
mucosa.evaluate("run", "other", "scores")
mucosa.compare("scores", "scores")
mucosa.export("run", "export")
"""
    make_class_dataset(tmp_path / "data", 24)
    make_class_dataset(tmp_path / "other", 4, first=100)
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
