import tracemalloc
from itertools import islice, repeat

import numpy as np
import PIL.Image
import pytest
from factories import save_image
from video_factories import make_frame, make_predictor

from mucosa import InputError

LESION_FRAME = make_frame((60, 60, 0.8))


def get_event_spans(results):
    return [(event.start_frame, event.end_frame) for result in results for event in result.events]


def test_predict_gives_the_same_findings_for_a_path_an_image_an_array_and_a_list(tmp_path):
    model, path = make_predictor(), save_image(tmp_path / "a.png", LESION_FRAME)
    images = [path, str(path), PIL.Image.open(path), LESION_FRAME, make_frame()[:50]]
    batch = model.predict(images)
    assert [findings.mask.any() for findings in batch] == [True] * 4 + [False]
    for image, findings in zip(images, batch, strict=True):
        np.testing.assert_array_equal(model.predict(image).mask, findings.mask)
    assert model.predict([]) == []


def test_predict_names_the_invalid_image_of_a_list():
    with pytest.raises(InputError, match=r"image\[1\] has dtype float64"):
        make_predictor().predict([LESION_FRAME, LESION_FRAME / 255])


def test_track_yields_each_result_before_it_reads_the_next_frame():
    frames = iter([LESION_FRAME] * 5 + [make_frame()] * 40)
    results = make_predictor().track(frames, fps=25)
    fourth = list(islice(results, 4))[-1]
    assert frames.__length_hint__() == 41
    assert (fourth.findings.boxes.track_ids.tolist(), fourth.findings.mask[60, 60], len(fourth.open_events)) == (
        [1],
        1,
        1,
    )
    (finishing,) = [result for result in results if result.events]
    assert (finishing.index, get_event_spans([finishing])) == (32, [(3, 6)])


@pytest.mark.parametrize(("task", "start_frame"), [("localise", 3), ("classify", 0)])
def test_track_finishes_open_events_at_the_end(task, start_frame):
    frames, model = [LESION_FRAME] * 5, make_predictor(task)
    assert get_event_spans(model.track(frames)) == [(start_frame, 4)]
    assert get_event_spans(list(model.track(iter(frames)))) == [(start_frame, 4)]


def test_track_starts_a_new_track_when_the_frame_size_changes():
    frame = make_frame((60, 60, 0.95))
    results = list(make_predictor().track([frame, frame, frame[:120], frame[:120]]))
    assert [result.findings.boxes.track_ids.tolist() for result in results] == [[1], [1], [2], [2]]
    assert results[-1].findings.mask.shape == (120, 128)


@pytest.mark.parametrize("frame", [None, LESION_FRAME / 255, LESION_FRAME[:0]])
def test_track_names_an_invalid_frame_and_keeps_earlier_results(frame):
    results = []
    with pytest.raises(InputError, match="Frame 4 has"):
        results.extend(make_predictor().track([LESION_FRAME] * 4 + [frame]))
    assert (len(results), get_event_spans(results)) == (4, [(3, 3)])


@pytest.mark.parametrize(("frames", "fps"), [([], 0), ([], None), ("clip.mp4", 25), (None, 25)])
def test_track_rejects_invalid_arguments_at_once(frames, fps):
    with pytest.raises(InputError):
        make_predictor().track(frames, fps)


def test_track_uses_constant_memory():
    results = make_predictor().track(repeat(LESION_FRAME))
    tracemalloc.start()
    try:
        sizes = [tracemalloc.get_traced_memory()[0] for result in islice(results, 300) if result.index in (149, 299)]
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 40_000
