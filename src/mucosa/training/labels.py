"""Checks that a data set's labels can train the recipe's model."""

from __future__ import annotations

from mucosa.data.dataset import LESION, NORMAL, FrameSet
from mucosa.errors import InputError
from mucosa.recipes.schema import TrainRecipe


def resolve_classes(data: FrameSet, recipe: TrainRecipe) -> tuple[FrameSet, dict[str, str]]:
    """Return `data` with the classes that the model will have, and the class of each original label."""
    names = data.classes.names
    if data.task == "localise":
        if not any(frame.lesions for frame in data.frames):
            raise InputError(
                f"No mask or box marks a lesion, in {data.frames[0].id} or any other.\nAdd frames that show one."
            )
    elif len(names) < 2:
        raise InputError(
            f"Every frame has the label {names[0]}, such as {data.frames[0].path}.\nAdd frames of a second class."
        )
    elif len(data.classes.normal) == len(names):
        raise InputError(f"--normal names every label ({', '.join(names)}).\nLeave out those that mean a lesion.")
    elif recipe.binary and data.classes.normal:
        return data.to_binary(), {name: NORMAL if name in data.classes.normal else LESION for name in names}
    elif recipe.binary and len(names) > 2:
        raise InputError(
            f"The {recipe.name} recipe has binary=true, but the data has {len(names)} classes.\n"
            f"Say with --normal which of {', '.join(names)} is normal."
        )
    return data, {name: name for name in names}
