import io
import json

import cv2
import numpy as np
import PIL.Image
import pytest
from factories import save_image
from video_factories import make_frame, make_predictor

import mucosa
from mucosa.reports.endocv import encode_jpeg_mask


def test_predict_writes_what_the_endocv_evaluator_reads(tmp_path):
    save_image(tmp_path / "in/EndoCV_DATA2/a.png", make_frame((30, 40, 0.8)))
    save_image(tmp_path / "in/EndoCV_DATA4/b.png", make_frame((61, 67, 0.8)))
    output = mucosa.predict(make_predictor(), tmp_path / "in", tmp_path / "out", format="endocv")

    submission = json.loads((output / "detection/EndoCV_DATA2.json").read_text())
    category_names = {category["id"]: category["name"] for category in submission["categories"]}
    assert [image["file_name"] for image in submission["images"]] == ["a.png"]
    assert [category_names[box["category_id"]] for box in submission["annotations"]] == ["polyp"]
    np.testing.assert_allclose(submission["annotations"][0]["bbox"], [20, 30, 21, 21], atol=1)

    mask = cv2.imread(output / "segmentation/EndoCV_DATA4_pred/b_mask.jpg") > 0
    assert mask.any()
    np.testing.assert_array_equal(mask, cv2.imread(output / "masks/EndoCV_DATA4/b.png") > 0)


@pytest.mark.parametrize("density", [0, 0.01, 0.1, 0.5, 0.99, 1])
@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (64, 64), (101, 135)])
def test_encode_jpeg_mask_round_trips_at_thresholds_0_and_127(shape, density):
    mask = np.random.default_rng(0).random(shape) < density
    image = PIL.Image.open(io.BytesIO(encode_jpeg_mask(mask)))
    assert image.format == "JPEG"
    np.testing.assert_array_equal(np.asarray(image) > 0, mask)
    np.testing.assert_array_equal(np.asarray(image) > 127, mask)
