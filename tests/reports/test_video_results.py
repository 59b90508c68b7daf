import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from mucosa.inference.frame_record import Detection
from mucosa.reports.video_results import encode_rle


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)), st.tuples(*[st.integers(0, 2)] * 4))
def test_encode_rle_matches_pycocotools(foreground, margins):
    left, top, right, bottom = margins
    height, width = foreground.shape
    xyxy = np.array([left, top, left + width, top + height], float)
    frame_mask = np.pad(foreground, [(top, bottom), (left, right)]).astype(np.uint8)
    rle = encode_rle(Detection(xyxy, 1, 1, True, foreground.astype(np.uint8) * 255), frame_mask.shape)
    assert rle["counts"] == coco_mask.encode(np.asfortranarray(frame_mask))["counts"].decode()
