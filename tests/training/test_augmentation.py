import cv2
import numpy as np
import pytest
import torch
from factories import make_image, make_square_mask

from mucosa.models.device import DeviceConfig
from mucosa.recipes.loader import load_recipe
from mucosa.recipes.schema import TrainRecipe
from mucosa.training.augmentation.sampling import AUGMENTATION_SAMPLERS
from mucosa.training.augmentation.transforms import apply_augmentation
from mucosa.training.datasets import Sample

RECIPE = load_recipe(TrainRecipe, "fast", ("train", "localise"), {"train_size": 48, "mirror": 0.5})


def augment_with_opencv(sample, parameters):
    size = parameters.output_size[::-1]
    matrix = np.column_stack([parameters.linear, (np.array(size) - 1) / 2 - parameters.linear @ parameters.centre])
    border = cv2.BORDER_REFLECT if parameters.reflects else cv2.BORDER_CONSTANT
    image = cv2.warpAffine(sample.image.astype(np.float32), matrix, size, borderMode=cv2.BORDER_REFLECT)
    if parameters.blur_sigma:
        image = cv2.GaussianBlur(image, (0, 0), parameters.blur_sigma, borderType=cv2.BORDER_REPLICATE)
    image = 255 * (cv2.transform(image, parameters.color_matrix).clip(0, 255) / 255) ** parameters.gamma
    coverage = cv2.warpAffine(np.ones(sample.mask.shape, np.float32), matrix, size, borderMode=border)
    mask = cv2.warpAffine(sample.mask, matrix, size, flags=cv2.INTER_NEAREST, borderMode=border)
    return image * coverage[..., None], mask


@pytest.mark.parametrize("name", AUGMENTATION_SAMPLERS)
def test_apply_augmentation_equals_opencv(name):
    width = 50 if name == "detectron" else 64
    samples = [Sample(make_image(seed)[:, :width], make_square_mask(2)[:, :width]) for seed in range(12)]
    rng = np.random.default_rng(0)
    parameters = [AUGMENTATION_SAMPLERS[name](sample, rng, RECIPE) for sample in samples]
    pixels, masks = (torch.from_numpy(np.stack(arrays)) for arrays in list(zip(*samples, strict=True))[:2])
    pixels, masks = apply_augmentation(pixels, masks, parameters, DeviceConfig.detect("cpu"))
    for row, sample in enumerate(samples):
        expected_image, expected_mask = augment_with_opencv(sample, parameters[row])
        assert np.abs(pixels[row].numpy() - expected_image).max() < 2
        assert np.mean(masks[row].numpy() != expected_mask) < 0.002
