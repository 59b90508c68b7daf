import pytest
import torch
from lightly.loss import BarlowTwinsLoss, NegativeCosineSimilarity, NTXentLoss
from torch.nn import functional as F

from mucosa.recipes.loader import load_recipe
from mucosa.recipes.schema import PretrainRecipe
from mucosa.training.pretraining.barlow_twins import barlow_twins_loss
from mucosa.training.pretraining.byol import byol_loss
from mucosa.training.pretraining.moco import moco_loss
from mucosa.training.schedules import get_lr_multiplier

QUEUE = F.normalize(torch.randn(64, 24, generator=torch.Generator().manual_seed(9)))


def compute_lightly_moco_loss(queries, keys):
    loss = NTXentLoss(temperature=0.2, memory_bank_size=(64, 24))
    loss.memory_bank.bank = QUEUE.clone()
    return loss(queries, keys)


LOSS_PAIRS = {
    "barlow": (barlow_twins_loss, BarlowTwinsLoss(lambda_param=5e-3)),
    # The squared error of unit vectors is 2 - 2 cos, and lightly keeps only the last term's cosine.
    "byol": (byol_loss, lambda a, b: 2 + 2 * NegativeCosineSimilarity()(a, b)),
    "moco": (lambda a, b: moco_loss(a, b, QUEUE, 0.2), compute_lightly_moco_loss),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", LOSS_PAIRS)
def test_loss_equals_lightly_in_value_and_gradient(method, seed):
    torch.manual_seed(seed)
    views = [torch.randn(16, 24, requires_grad=True) for _ in range(2)]
    actual, expected = (loss(*views) for loss in LOSS_PAIRS[method])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, views), torch.autograd.grad(expected, views))


def test_moco_loss_ignores_excluded_queue_entries():
    queries, keys = torch.randn(2, 4, 24, generator=torch.Generator().manual_seed(0))
    excluded_mask = (torch.arange(64) >= 40).expand(4, -1)
    torch.testing.assert_close(
        moco_loss(queries, keys, QUEUE, 0.2, excluded_mask), moco_loss(queries, keys, QUEUE[:40], 0.2)
    )


def test_paper_schedule_warms_up_for_ten_epochs_and_ends_at_a_thousandth():
    recipe = load_recipe(PretrainRecipe, "paper", ("pretrain", "barlow"), {"method": "barlow"})
    assert [get_lr_multiplier(epoch / 300, recipe) for epoch in (5, 10, 155, 300)] == pytest.approx(
        [0.5, 1, 0.5005, 0.001], abs=2e-4
    )
