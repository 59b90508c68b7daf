"""The supervised losses. Each returns one value per frame."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def classification_loss(logits: Tensor, targets: Tensor, is_lesion_class: Tensor | None) -> Tensor:
    """Cross-entropy against probabilities, plus that of lesion against normal if `is_lesion_class` is given."""
    log_probabilities = logits.log_softmax(dim=1)
    loss = -(targets * log_probabilities).sum(dim=1)
    if is_lesion_class is not None:
        for is_selected in (is_lesion_class, ~is_lesion_class):
            log_total = log_probabilities.masked_fill(~is_selected, -1e4).logsumexp(dim=1)
            loss = loss - (targets * is_selected).sum(dim=1) * log_total
    return loss


def segmentation_loss(logits: Tensor, masks: Tensor, class_count: int) -> Tensor:
    """Binary cross-entropy and soft Dice for any lesion, plus cross-entropy among the classes inside lesions.

    Args:
        logits: (batch, channels, height, width). Channel 0 is any lesion, and any further channels are the classes.
        masks: (batch, mask_height, mask_width) class ids, at any resolution.
    """
    class_ids = torch.arange(1, class_count + 1, device=masks.device)[:, None, None]
    class_fractions = F.adaptive_avg_pool2d((masks[:, None] == class_ids).float(), (logits.shape[2], logits.shape[3]))
    lesion_logits, target = logits[:, 0], class_fractions.sum(dim=1)
    probability = lesion_logits.sigmoid()
    smoothing = target.shape[1] * target.shape[2] * 1e-3
    intersection, total = (probability * target).sum(dim=(1, 2)), (probability + target).sum(dim=(1, 2))
    dice = (2 * intersection + smoothing) / (total + smoothing)
    loss = F.binary_cross_entropy_with_logits(lesion_logits, target, reduction="none").mean(dim=(1, 2)) + 1 - dice
    if logits.shape[1] > 1:
        class_loss = -(class_fractions * logits[:, 1:].log_softmax(dim=1)).sum(dim=(1, 2, 3))
        loss = loss + class_loss / (target.sum(dim=(1, 2)) + smoothing)
    return loss
