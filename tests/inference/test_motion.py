import numpy as np
from video_factories import SIDE, make_frame

from mucosa.inference.motion import MotionEstimator


def estimate_motions(frames):
    estimator = MotionEstimator()
    return [estimator.update(n, n / 25, frame, (0, 0, *frame.shape[1::-1])) for n, frame in enumerate(frames)]


def test_motion_estimator_moves_a_box_with_the_scene_despite_a_change_of_exposure():
    motion = estimate_motions([make_frame(), (make_frame(shift=9) * 0.8).astype(np.uint8)])[1]
    np.testing.assert_allclose(motion.move_box(np.array([50.0, 50, 70, 70])), [41, 50, 61, 70], atol=1)


def test_motion_estimator_separates_scenes_but_not_at_a_flash_or_an_outlier():
    flash = np.full((SIDE, SIDE, 3), 255, np.uint8)
    frames = [make_frame(), flash, make_frame(shift=4), make_frame(scene=1), make_frame(shift=8), make_frame(scene=2)]
    assert [motion.scene_id for motion in estimate_motions(frames)] == [0, 0, 0, 3, 0, 5]


def test_motion_estimator_starts_a_scene_when_the_frame_size_changes():
    frames = [make_frame(), make_frame()[::2, ::2], make_frame()[:1, :1]]
    assert [motion.scene_id for motion in estimate_motions(frames)] == [0, 1, 2]
