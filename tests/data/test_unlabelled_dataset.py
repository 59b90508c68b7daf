import numpy as np
from factories import make_image, save_image

from mucosa.data.dataset import Frame
from mucosa.data.perceptual_hash import stack_hashes
from mucosa.data.unlabelled_dataset import PackOptions, UnlabelledDataset, hash_source_frames, pack_unlabelled_dataset


def write_frames(directory, images):
    return [Frame(str(index), save_image(directory / f"{index}.png", image)) for index, image in enumerate(images)]


def test_pack_unlabelled_dataset_skips_cropped_copies_of_excluded_frames(tmp_path):
    images = [make_image(seed, side=128) for seed in range(5)]
    excluded = stack_hashes(hash_source_frames(write_frames(tmp_path / "test", images[:2]), [], []))
    frames = write_frames(tmp_path / "pool", [image[10:-6, 14:] for image in images] + [np.zeros_like(images[0])])
    packed = pack_unlabelled_dataset(frames, [], excluded, PackOptions(64, False, True, 1), tmp_path / "cache")
    reopened = UnlabelledDataset.open(tmp_path / "cache")
    assert (len(reopened), reopened.skipped) == (3, {"excluded": 2, "black": 1})
    np.testing.assert_array_equal(reopened.hashes, packed.hashes)
    np.testing.assert_array_equal(reopened.hashes, stack_hashes(hash_source_frames(frames[2:5], [], [])))
