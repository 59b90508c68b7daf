import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from mucosa.utils.io import atomic_write, escape_cell, unescape_cell


@given(st.text("'=+-@\ta1", max_size=5))
def test_escape_cell_prevents_formulas_and_is_reversible(text):
    assert not escape_cell(text).startswith(tuple("=+-@\t"))
    assert unescape_cell(escape_cell(text)) == text


def test_atomic_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "kept.txt").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as temporary_path:
        temporary_path.write_text("ha")
        raise OSError("full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_atomic_write_applies_the_umask_whatever_the_writer_does(tmp_path, umask, mode):
    previous_umask = os.umask(umask)
    try:
        with atomic_write(tmp_path / "a.safetensors") as temporary_path:
            save_file({"a": np.zeros(1)}, temporary_path)
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "a.safetensors").stat().st_mode & 0o777 == mode
