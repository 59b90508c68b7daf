"""Every setting of a recipe, with its limits. `docs/recipes.md` explains each."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

type UnitInterval = Annotated[float, Field(ge=0, le=1)]
type ImageSize = Annotated[int, Field(ge=28, le=4096)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class BaseRecipe(_StrictModel):
    """The settings of every job. Field names are stored in runs.

    A new setting needs a default that reproduces the behaviour from before it, since older runs get that default.
    """

    name: str
    encoder: str
    pretrained: bool = True
    size: ImageSize
    crop_to_view: bool = True
    tuned: UnitInterval  # of the encoder's blocks, counted from the last
    precision: Literal["auto", "fp32"] = "auto"

    # The job ends at whichever of these comes first.
    epochs: PositiveFloat | None = None
    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None

    batch: PositiveInt
    optimiser: Literal["adamw", "sgd", "lars"] = "adamw"
    lr: PositiveFloat
    encoder_lr: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 0
    warmup: UnitInterval = 0
    final_lr: UnitInterval = 0  # where the cosine ends, as a fraction of the peak; 1 keeps the rate constant
    clip: PositiveFloat | None = None
    cache_gb: NonNegativeFloat = 20

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if not (self.epochs or self.steps or self.minutes):
            raise ValueError("give one of epochs, steps and minutes")
        return self


class TrainRecipe(BaseRecipe):
    head: Literal["attention", "linear", "dense", "mask_rcnn", "module"]
    taps: tuple[UnitInterval, ...] = Field((1.0,), min_length=1)  # the depths that the head reads
    width: Annotated[int, Field(ge=32, multiple_of=32)] = 128
    detail: bool = False
    max_size: ImageSize | None = (
        None  # keeps the aspect ratio: `size` is then the shorter side, and this caps the longer
    )
    train_size: ImageSize | None = None
    remove_insets: Literal["never", "training", "always"] = "always"
    augment: Literal["none", "turn", "detectron", "strong"] = "none"
    zoom: tuple[PositiveFloat, PositiveFloat] = (0.6, 1.4)
    colour: NonNegativeFloat = 1
    mirror: UnitInterval = 0  # the probability that reflections, not black, surround a frame that is zoomed out
    binary: bool = False
    label_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    negative_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.25  # of each batch, given --negatives

    fold_count: Annotated[int, Field(ge=2, le=100)] = 5
    final_fraction: Annotated[float, Field(ge=0, lt=1)] = 0  # of the budget, for one model on all folds
    withhold_sequences: bool = False
    select: Literal["last", "validation", "left_out"] = "last"
    checkpoints: PositiveInt = 50
    calibrate: bool = True
    vote: Annotated[float, Field(gt=0, le=1)] = 0.6
    iou: UnitInterval = 0.55

    rois: PositiveInt = 512
    detector_weights: str | None = None


class PretrainRecipe(BaseRecipe):
    method: str
    hidden: PositiveInt  # the projection head's widths
    output: PositiveInt
    bias_lr: PositiveFloat = 1  # for biases and norms, as a fraction of the rate
    momentum: tuple[UnitInterval, UnitInterval] = (0.996, 1)  # of the EMA network, from the start to the end
    temperature: PositiveFloat = 0.2
    queue: PositiveInt = 65_472
    splits: PositiveInt = 4  # of a batch, for MoCo's batch norm
    off_diagonal: NonNegativeFloat = 5e-3

    focus: Annotated[float, Field(gt=0, le=1)] = 1  # both views come from one window with this fraction of the frame
    crop: Annotated[float, Field(gt=0, le=1)] = 0.08  # the smallest fraction of the frame in a view
    jitter: Annotated[float, Field(ge=0, le=2)] = 1
    grey: UnitInterval = 0.2
    blur: tuple[UnitInterval, UnitInterval] = (1, 0.1)  # the probability in each view
    solarise: tuple[UnitInterval, UnitInterval] = (0, 0.2)
    turn: bool = False

    curate: bool = False  # skip black, blurred and near-identical frames
    neighbours: UnitInterval = 0  # the probability that the second view comes from a nearby frame
    neighbourhood: NonNegativeInt = 0  # frames on each side that are never negatives; above 0, the queue is capped too

    monitor_size: ImageSize | None = None
    select: Literal["edcp", "knn"] = "edcp"
    checkpoints: PositiveInt = 15
    patience: PositiveInt | None = None
    keep_checkpoints: bool = False
