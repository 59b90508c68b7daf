"""What reporting guidelines ask for: the flow of frames, and the items of CLAIM and TRIPOD+AI that results answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mucosa.artifacts.model_metadata import ModelMetadata
from mucosa.data.dataset import FrameSet
from mucosa.evaluation.summary import Evaluation
from mucosa.reports.formatting import format_count, format_names
from mucosa.reports.methods import describe_network, describe_scores

# The kinds of problem that list frames which were read, but left without a label.
_EXCLUSION_REASONS = {
    "unlabelled": "without a label",
    "ignored": "ignored by --label-map",
    "several_labels": "labelled both normal and a lesion",
}
_UNSCORED_REASONS = {"members": "in no scored fold", "predictions": "without a prediction"}


class FlowStep(NamedTuple):
    label: str
    frame_count: int
    exclusions: list[str]  # of frames between this step and the next


class ChecklistItem(NamedTuple):
    topic: str
    guidelines: str
    answer: str


def build_frame_flow(evaluation: Evaluation, data: FrameSet, labelled_count: int) -> list[FlowStep]:
    excluded_counts = {
        reason: sum(len(problem.files) for problem in data.problems if problem.kind == kind)
        for kind, reason in _EXCLUSION_REASONS.items()
    }
    exclusions = [f"{count:,} {reason}" for reason, count in excluded_counts.items() if count]
    unscored = []
    if unscored_count := labelled_count - len(evaluation.cases):
        reason = _UNSCORED_REASONS.get(evaluation.scored_by, "used in training, or related to such frames")
        unscored.append(f"{unscored_count:,} {reason}")
    return [
        FlowStep("read", labelled_count + sum(excluded_counts.values()), exclusions),
        FlowStep("labelled", labelled_count, unscored),
        FlowStep("scored", len(evaluation.cases), []),
    ]


def build_checklist(
    summary: Mapping[str, Any], model: ModelMetadata | None, flow: Sequence[FlowStep]
) -> list[ChecklistItem]:
    """Return the items by topic, since their numbers differ between the guidelines' editions."""
    both = "CLAIM, TRIPOD+AI"
    unknown = "Unknown for saved predictions."
    centres = list(summary["by_centre"])
    unseen_centres = [name for name in centres if summary["centre_seen"][name] is False]
    external = "Every scored centre has the name of a training centre."
    if unseen_centres:
        scorer = "the member that scored it" if summary["scored_by"] == "members" else "the model"
        external = f"Unseen by {scorer}, going by name: {format_names(unseen_centres, 'centre')}."
    sample = [format_count(summary["cases"], "frame"), format_count(summary["groups"], "independent group")]
    subgroups = ["centre", *summary.get("by_column", ())]
    if "patients" in summary:
        sample.append(format_count(summary["patients"]["count"], "identified patient"))
    preprocessing = unknown
    if model:
        steps = ["cropped to the field of view"] if model.preprocessing.crop_to_view else []
        steps += ["cleared of insets"] if model.preprocessing.remove_insets else []
        preprocessing = (
            f"Frames were {format_names([*steps, f'resized to {model.preprocessing.size} pixels'], 'step')}."
        )
    network = unknown
    if model:
        network = f"{describe_network(model.student or model.recipe)}. See Methods."
    return [
        ChecklistItem("Data sources", both, f"{format_names(centres, 'centre')}."),
        ChecklistItem("Flow of data", both, ", ".join(f"{step.frame_count:,} {step.label}" for step in flow) + "."),
        ChecklistItem("Sample size", both, f"{', '.join(sample)}."),
        ChecklistItem("Outcome", both, f"The supplied labels: {format_names(summary['classes'], 'label')}."),
        ChecklistItem("Preprocessing", both, preprocessing),
        ChecklistItem("Partitions", both, f"{describe_scores(summary)} A group is one {summary['interval_unit']}."),
        ChecklistItem("Model, initialization and training", both, network),
        ChecklistItem("Software", both, "The versions are under Methods."),
        ChecklistItem("Output and threshold", "TRIPOD+AI", f"A score, reported from {summary['threshold']:.3g}."),
        ChecklistItem("Performance and uncertainty", both, "Intervals are 95 %, from a bootstrap over groups."),
        ChecklistItem("External testing", "CLAIM", external if model else unknown),
        ChecklistItem("Subgroups and heterogeneity", "TRIPOD+AI", f"Results by {', '.join(subgroups)}."),
        ChecklistItem("Failure analysis", "CLAIM", "See the worst cases, and cases.csv."),
    ]
