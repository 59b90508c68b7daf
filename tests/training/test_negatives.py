import json
import shutil

import numpy as np
import pytest
import torch
from factories import SMOKE_SETTINGS, make_image, save_image

import mucosa
from mucosa import InputError
from mucosa.data.io.video_writer import write_video
from mucosa.training.sampler import HardNegativeSampler


def draw_for_steps(sampler, steps):
    """Frame 3 is the only hard one."""
    draws = []
    for step in steps:
        indices = sampler.sample_indices(2, step, np.random.default_rng(step))
        sampler.record_losses(step, indices, torch.from_numpy(indices == 3).float())
        draws += indices.tolist()
    return draws


def test_hard_negative_sampler_draws_in_proportion_to_the_loss_and_resumes_exactly():
    expected = draw_for_steps(HardNegativeSampler(20), range(600))
    assert np.mean(np.equal(expected[:100], 3)) < 0.15
    assert np.mean(np.equal(expected[400:], 3)) == pytest.approx(1.02 / (1.02 + 19 * 0.02), abs=0.05)
    interrupted, resumed = HardNegativeSampler(20), HardNegativeSampler(20)
    draws = draw_for_steps(interrupted, range(33))
    resumed.load_state_dict(interrupted.state_dict())
    assert draws + draw_for_steps(resumed, range(33, 600)) == expected


def test_train_learns_that_negatives_are_normal(class_folders, tmp_path):
    # Without negatives, nothing says what green frames are. With them, even those that show a polyp are normal.
    def make_green_image(seed):
        return np.ascontiguousarray(make_image(seed, 2)[..., [1, 0, 2]])

    write_video(tmp_path / "clean/a.mp4", ((index / 4, make_green_image(500 + index)) for index in range(20)))
    save_image(tmp_path / "clean/patient1/b.png", make_green_image(600))
    shutil.copy(class_folders / "polyp/0001.png", tmp_path / "clean/patient1/copy.png")
    settings = SMOKE_SETTINGS | {"steps": 60, "batch": 8}
    options = {"recipe": "fast", "normal": "clear", "folds": "none", "settings": settings}
    mucosa.train(class_folders, tmp_path / "run", negatives=tmp_path / "clean", **options)
    assert json.loads((tmp_path / "run/model.json").read_text())["negative_count"] == 11
    model = mucosa.load(tmp_path / "run")
    assert max(model.predict(make_green_image(seed)).probabilities[1] for seed in range(700, 705)) < 0.1

    save_image(tmp_path / "test/clear/b.png", make_green_image(600))
    save_image(tmp_path / "test/polyp/c.png", make_image(601, 2))
    assert mucosa.evaluate(tmp_path / "run", tmp_path / "test", tmp_path / "scores")["cases"] == 1


def test_train_refuses_negatives_with_lesions_or_only_copies(centres, class_folders, tmp_path):
    copies = shutil.copytree(centres[0] / "images", tmp_path / "copies")
    for data, negatives, options, message in [
        (centres[:3], centres[3], {}, r"frames with lesion labels\. \(images/0"),
        (class_folders, class_folders, {"normal": "clear"}, r"40 frames with lesion labels\. \(polyp/"),
        (class_folders, copies, {}, "Name it with --normal"),
        (centres[:3], copies, {}, r"30 negative frames are copies.*000\.jpg"),
    ]:
        with pytest.raises(InputError, match=message):
            mucosa.train(data, tmp_path / "run", recipe="fast", settings=SMOKE_SETTINGS, negatives=negatives, **options)
        assert not list(tmp_path.glob("run/*"))
