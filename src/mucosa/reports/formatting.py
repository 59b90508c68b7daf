"""Counts, metric names and numbers as pages and tables show them."""

from __future__ import annotations

from collections.abc import Sequence

_MAX_LISTED_NAMES = 4
_METRIC_NAMES = {
    "f1": "F1",
    "f2": "F2",
    "macro_f1": "Macro F1",
    "kappa": "Cohen's kappa",
    "mcc": "MCC",
    "auroc": "AUROC",
    "ece": "Calibration error",
    "map": "mAP",
    "ap50": "AP at IoU 0.5",
    "ap_small": "AP, small",
    "ap_medium": "AP, medium",
    "ap_large": "AP, large",
    "dice_lesion_frames": "Dice, lesion frames",
    "empty_frame_specificity": "Empty frames left clear",
    "delay_s": "Delay, seconds",
    "boundary_f1": "Boundary F1",
    "precision_predicted_frames": "Precision, frames with a prediction",
    "detection_precision": "Precision of reported boxes",
    "endocv_segmentation": "EndoCV segmentation",
    "endocv_detection": "EndoCV detection",
    "mean_dice": "Mean Dice",
    "mean_iou": "Mean IoU",
    "weighted_f": "Weighted F",
    "s_measure": "S-measure",
    "e_measure": "Mean E-measure",
    "mae": "MAE",
    "edcp": "EDCP",
    "edcp_raw": "EDCP, raw",
    "knn": "Nearest neighbours",
}


def get_metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric.replace("_", " ").capitalize())


def format_count(count: int, noun: str) -> str:
    """Return "1 frame" or "1,200 frames"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str], noun: str) -> str:
    """Return "A, B and C" or, for many names, their count."""
    if not 0 < len(names) <= _MAX_LISTED_NAMES:
        return format_count(len(names), noun)
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def format_number(value: float) -> str:
    """Return three decimals, with a minus sign that a spreadsheet does not take for a formula."""
    return f"{value:z.3f}".replace("-", "\N{MINUS SIGN}")
