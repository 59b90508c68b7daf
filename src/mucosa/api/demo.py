"""Every command in turn, on generated frames."""

from __future__ import annotations

from typing import Any

from mucosa.api.evaluate import evaluate
from mucosa.api.export import export
from mucosa.api.inspect import inspect
from mucosa.api.predict import predict
from mucosa.api.pretrain import pretrain
from mucosa.api.train import train
from mucosa.artifacts.job_manifest import claim_output_directory
from mucosa.data.io.video_writer import write_video
from mucosa.data.synthetic import CENTRE_TINTS, SyntheticDataGenerator
from mucosa.utils.io import PathLike, to_path
from mucosa.utils.progress import log_message

# A small network from random weights, so that nothing is downloaded.
_SHARED_SETTINGS = {"size": 96, "tuned": 1, "encoder_lr": 2e-3, "lr": 2e-3}
_PRETRAIN_SETTINGS = _SHARED_SETTINGS | {
    "pretrained": False,
    "size": 64,
    "monitor_size": 96,
    "steps": 40,
    "batch": 32,
    "checkpoints": 4,
}
_TRAIN_SETTINGS = _SHARED_SETTINGS | {"steps": 130, "width": 32, "taps": [0.5, 0.75], "colour": 0.5}


def demo(out: PathLike = "demo") -> dict[str, Any]:
    """Inspect, pretrain, train, evaluate, export and predict. Returns the scores on a centre never seen."""
    directory = to_path(out)
    claim_output_directory(directory, {"command": "demo"})
    generator = SyntheticDataGenerator()
    log_message("1/6 Generating frames from four synthetic centres, and inspecting three.")
    *centres, test_centre = (generator.write_centre(directory / "data" / name, name, 80) for name in CENTRE_TINTS)
    video = directory / "data/clip.mp4"
    if not video.is_file():
        write_video(
            video,
            (
                (index / 25, image)
                for index, image in enumerate(generator.render_clip(test_centre.name, [0, 1, 0, 1, 0], 40))
            ),
        )
    inspect(centres, directory / "inspection")

    log_message("2/6 Pretraining an encoder on those frames, without their labels.")
    log_message(
        pretrain(centres, directory / "encoder", monitor=centres[0], encoder="resnet10t", settings=_PRETRAIN_SETTINGS)[
            "verdict"
        ]
    )
    log_message("3/6 Training a member for each left-out centre.")
    train(centres, directory / "run", recipe="default", encoder=directory / "encoder", settings=_TRAIN_SETTINGS)
    log_message(f"4/6 Scoring the ensemble on {test_centre.name}, which it has never seen.")
    scores = evaluate(directory / "run", test_centre, directory / "evaluation")
    log_message("5/6 Exporting it to ONNX.")
    export(directory / "run", directory / "export")
    log_message("6/6 Running the export on images and on a video.")
    predict(directory / "export", [test_centre, video], directory / "predictions", overlay_video=True)
    return scores
