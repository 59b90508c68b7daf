from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from factories import make_image
from safetensors.numpy import load_file, save_file

from mucosa import InputError
from mucosa.data import provenance as provenance_module
from mucosa.data.dataset import Frame
from mucosa.data.perceptual_hash import compute_perceptual_hash, get_upright_hash, stack_hashes
from mucosa.data.provenance import TrainingProvenance


def make_frame(seed, directory="Alder", margin=0, **fields):
    image = make_image(seed, side=128)[margin : 128 - margin, margin : 128 - margin]
    name = Path(directory).name
    frame = Frame(str(seed), Path("/", directory, f"{seed}.png"), centre=name, source=name)
    if not fields.get("is_centre_declared"):
        fields["enclosing_directories"] = Path(directory).parts
    return replace(frame, perceptual_hash=compute_perceptual_hash(image), **fields)


def store(provenance, directory):
    provenance.write(directory)
    return TrainingProvenance.read(directory)


def test_find_unseen_frames_counts_each_kind_of_seen_frame(tmp_path):
    provenance = TrainingProvenance().with_labelled([make_frame(0, patient="7")])
    provenance = store(provenance.with_unlabelled(stack_hashes([make_frame(4).perceptual_hash])), tmp_path)
    frames = [
        make_frame(0, "Birch", margin=12),
        *(make_frame(seed, patient="07") for seed in (1, 2)),
        *(make_frame(seed, "Birch", patient="7") for seed in (5, 6, 7)),
        make_frame(4, margin=12),
        make_frame(3),
    ]
    is_unseen, warnings = provenance.find_unseen_frames(frames)
    assert is_unseen.tolist() == [False] * 3 + [True] * 5
    counts = {warning.kind: int(warning.split()[0]) for warning in warnings}
    assert counts == {"seen_frames": 1, "seen_patients": 2, "optimistic": 3, "seen_unlabelled": 1}


HOSPITAL_A = {"directory": "hospital_a/data", "centre": "hospital_a", "patient": "1"}
NEW_CASES = {"directory": "hospital_a/new_cases", "patient": "1"}


@pytest.mark.parametrize(
    ("trained", "scored", "is_seen"),
    [
        (HOSPITAL_A, HOSPITAL_A | {"directory": "hospital_b/data", "centre": "hospital_b"}, False),
        (HOSPITAL_A, HOSPITAL_A | {"directory": "HOSPITAL_A/followup", "centre": "HOSPITAL_A"}, True),
        (HOSPITAL_A, NEW_CASES, True),
        (NEW_CASES, HOSPITAL_A, True),
        (HOSPITAL_A, NEW_CASES | {"is_centre_declared": True}, False),
        ({"directory": "sites/Alder", "patient": "1"}, {"directory": "sites/Birch", "patient": "1"}, False),
        ({"patient": "1", "video": "clip"}, {"video": "clip"}, True),
        ({"video": "clip"}, {"patient": "1", "video": "clip"}, True),
        ({"patient": "1", "video": "clip"}, {"patient": "2", "video": "clip"}, False),
        ({"video": "train/1"}, {"video": "test/1"}, False),
    ],
)
def test_find_unseen_frames_matches_patients_within_their_centre(trained, scored, is_seen):
    provenance = TrainingProvenance().with_labelled([make_frame(0, **trained)])
    assert provenance.find_unseen_frames([make_frame(1, **scored)])[0].tolist() == [not is_seen]


def test_read_keeps_the_frames_and_patients_of_format_1(tmp_path):
    tensors = {
        "labelled": np.frombuffer(get_upright_hash(make_frame(0).perceptual_hash), "<u8").reshape(1, 5),
        "unlabelled": np.empty((0, 5), np.uint64),
        "patients": np.array(
            [[3847659251058101596, 9670890082850207386]], np.uint64
        ),  # patient 1 in a directory `data`
    }
    save_file(tensors, tmp_path / "seen.safetensors")
    provenance = store(TrainingProvenance.read(tmp_path).with_labelled([make_frame(9)]), tmp_path)
    frames = [make_frame(0), make_frame(1, **HOSPITAL_A), make_frame(9, margin=12), make_frame(2, patient="1")]
    is_unseen, warnings = provenance.find_unseen_frames(frames)
    assert is_unseen.tolist() == [False, False, False, True]
    assert warnings[-1].kind == "optimistic"


def test_write_stores_488_bytes_a_frame_and_caps_unlabelled_keypoints(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance_module, "_MAX_UNLABELLED_KEYPOINT_ROWS", 2)
    frames = [make_frame(seed) for seed in range(5)]
    hashes = stack_hashes(frame.perceptual_hash for frame in frames)
    TrainingProvenance().with_labelled(frames + frames).with_unlabelled(hashes).write(tmp_path)
    tensors = load_file(tmp_path / "seen.safetensors")
    assert tensors["labelled"].nbytes + tensors["labelled_keypoints"].nbytes == 5 * 488
    assert (len(tensors["unlabelled"]), len(tensors["unlabelled_keypoints"])) == (5, 2)


def test_read_refuses_a_truncated_file(tmp_path):
    (tmp_path / "seen.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="cannot be read"):
        TrainingProvenance.read(tmp_path)
