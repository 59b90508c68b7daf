"""Telling what each column of a table of predictions holds, by its header."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mucosa.data.io.tables import Table
from mucosa.data.label_options import LabelOptions
from mucosa.errors import InputError
from mucosa.structures.findings import Classes
from mucosa.utils.text import normalize_name

LESION_WORDS = frozenset({"lesion", "abnormal", "abnormality", "pathological", "positive"})
_CONFIDENCE_WORDS = frozenset({"conf", "confidence", "certainty", "max", "top"})
_SCORE_WORDS = frozenset({"score", "scores", "prob", "probs", "proba", "probability", "softmax", "conf", "confidence"})
_PREDICTION_WORDS = frozenset(
    {"pred", "preds", "predict", "predicted", "prediction", "predictions", "ypred", "yhat", "hat"}
)
_TRUTH_WORDS = frozenset(
    {"true", "ytrue", "truth", "groundtruth", "gt", "actual", "target", "reference", "expert", "reader"}
)
_NEUTRAL_WORDS = frozenset({"y", "label", "class", "name", "model", "mean", "avg", "final", "of", "1"})
_AFFIX = "|".join(sorted({"p", "pred", *_SCORE_WORDS}, key=len, reverse=True))
_AFFIX_PATTERNS = (
    re.compile(rf"(?P<affix>{_AFFIX})[ _.:-](?P<name>.+)", re.IGNORECASE),
    re.compile(rf"(?P<affix>{_AFFIX}) ?\((?P<name>.+)\)", re.IGNORECASE),
    re.compile(rf"(?P<name>.+)[ _.:-](?P<affix>{_AFFIX})", re.IGNORECASE),
)


class ClassLookup:
    """Finds a class by a name in any letter case, directly or through the label map."""

    def __init__(self, classes: Classes, label_options: LabelOptions) -> None:
        self.classes = classes
        self._label_options = label_options
        self._names = {_normalize_class_name(name): name for name in classes.names}
        self._names |= {normalize_name(name): name for name in classes.names}

    def find(self, name: str) -> str | None:
        for candidate in (name, self._label_options.rename(name) or ""):
            for key in (normalize_name(candidate), _normalize_class_name(candidate)):
                if key and key in self._names:
                    return self._names[key]
        return None


def _normalize_class_name(name: str) -> str:
    return " ".join(normalize_name(name).replace("_", " ").split()).rstrip(".")


@dataclass(frozen=True)
class Columns:
    """The header of each kind of column that the table has."""

    class_probabilities: dict[str, str]  # header -> class; empty unless every labelled class has one
    has_bare_class_names: bool  # those headers are the class names alone, as in a one-hot label table
    probability_count: int  # of columns such as `p_<class>`, whatever their classes
    lesion_score: str | None
    normal_score: str | None
    score: str | None  # a lesion score, or the confidence of the predicted class
    says_confidence: bool  # the header of `score` suggests the latter
    prediction: str | None
    truth: str | None
    label: str | None  # classes that may be either the ground truth or predictions

    @property
    def outputs(self) -> list[str]:
        """The columns that hold a model's output. A row in which all are empty has no prediction."""
        others = (self.lesion_score, self.normal_score, self.score, self.prediction)
        return [*self.class_probabilities, *filter(None, others)]


def classify_columns(table: Table, lookup: ClassLookup) -> Columns:
    classes = lookup.classes
    metadata_columns = {table.roles.get(role) for role in ("file", "centre", "patient", "video", "fold")}
    words = {title: _split_words(title) for title in table.header if title not in metadata_columns}
    truth_columns = [title for title in words if words[title] & _TRUTH_WORDS and not lookup.find(title)]
    families = _group_probability_columns([title for title in words if title not in truth_columns], lookup)
    complete = [affix for affix, family in families.items() if set(family.values()) >= set(classes.names)]
    affix = _select_one([affix for affix in complete if affix] or complete, (), table, "set of class probabilities")
    class_probabilities = {} if affix is None else families[affix]
    affixed = {title: name for affix, family in families.items() if affix for title, name in family.items()}

    lesion_names = [name for name in classes.names if name not in classes.normal]
    lesion_columns = [
        title
        for title, name in affixed.items()
        if [name] == lesion_names or (normalize_name(name) in LESION_WORDS and name not in classes.names)
    ]
    lesion_columns += [title for title in words if words[title] in ({"lesionscore"}, {"lesionprobability"})]
    normal_columns = [title for title, name in affixed.items() if (name,) == classes.normal]
    remaining = [
        title for title in words if title not in {*affixed, *class_probabilities, *truth_columns, *lesion_columns}
    ]
    score_columns = [title for title in remaining if words[title] & _SCORE_WORDS]
    prediction_columns = [
        title for title in remaining if words[title] & _PREDICTION_WORDS and title not in score_columns
    ]
    label_columns = [
        title
        for title in remaining
        if title not in score_columns + prediction_columns
        and (title == table.roles.get("label") or _holds_classes(table, title, lookup))
    ]
    if class_probabilities and affix:
        lesion_columns = normal_columns = score_columns = prediction_columns = []
    lesion_score = _select_one(lesion_columns, ("lesion_score",), table, "lesion score")
    score = None if lesion_score else _select_one(score_columns, ("score",), table, "score")
    return Columns(
        class_probabilities=class_probabilities,
        has_bare_class_names=affix == "",
        probability_count=len(affixed),
        lesion_score=lesion_score,
        normal_score=_select_one(normal_columns, (), table, "probability of the normal class"),
        score=score,
        says_confidence=bool(score and words[score] & _CONFIDENCE_WORDS),
        prediction=_select_one(prediction_columns, ("prediction",), table, "prediction"),
        truth=next(iter(truth_columns), None),
        label=label_columns[-1] if label_columns else None,
    )


def _split_words(title: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title))))


def _group_probability_columns(titles: Sequence[str], lookup: ClassLookup) -> dict[str, dict[str, str]]:
    """Return {affix: {header: class}} for headers such as `p_polyp`. The empty affix holds bare class names."""
    generic_words = _NEUTRAL_WORDS | _SCORE_WORDS | _PREDICTION_WORDS | _CONFIDENCE_WORDS
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for title in titles:
        if name := lookup.find(title):
            families[""][title] = name
        elif match := next(filter(None, (pattern.fullmatch(title) for pattern in _AFFIX_PATTERNS)), None):
            name, affix = lookup.find(match["name"]), match["affix"].casefold()
            # `model_a_pred` and `pred_label` hold classes, not the probability of one.
            if name or (affix != "pred" and not _split_words(match["name"]) <= generic_words):
                families[affix][title] = name or match["name"]
    return families


def _holds_classes(table: Table, title: str, lookup: ClassLookup) -> bool:
    cells = {row.cells[title] for row in table.rows if title in row.cells}
    return bool(cells) and all(map(lookup.find, cells))


def _select_one(candidates: Sequence[str], preferred: Sequence[str], table: Table, meaning: str) -> str | None:
    candidates = [candidate for candidate in candidates if normalize_name(candidate) in preferred] or candidates
    if len(candidates) > 1:
        raise InputError(
            f"In {table.path}, both {candidates[0]!r} and {candidates[1]!r} may be the {meaning}.\nKeep one."
        )
    return candidates[0] if candidates else None
