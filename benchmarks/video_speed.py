"""Whole-command speed and memory on long videos made from the public frames. The videos are for timing only."""

import argparse
import shutil
from itertools import cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np
from experiments import whole_command

from mucosa.data.io.images import read_image
from mucosa.data.io.video import decode_video
from mucosa.data.io.video_writer import write_video


def write_repeated_video(source_path, output_path, repeat_count):
    """Repeat a video without encoding it again."""
    with av.open(source_path) as source, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        duration = source.streams.video[0].duration
        for repeat_index in range(repeat_count):
            source.seek(0)
            for packet in source.demux():
                if packet.dts is not None:
                    packet.pts += repeat_index * duration
                    packet.dts += repeat_index * duration
                    packet.stream = stream
                    output.mux(packet)


def render_1080p_frames(data_directory):
    """Yield the colonoscopy clip on a 1080p screen."""
    for frame in decode_video(data_directory / "video/colonoscopy.mp4"):
        screen = np.full((1080, 1920, 3), 16, np.uint8)
        screen[:, 620:1880] = cv2.resize(frame.pixels(), (1260, 1080), interpolation=cv2.INTER_CUBIC)
        yield screen


def time_prediction(model, source_path, repeat_count):
    video = source_path.with_stem(f"{source_path.stem}-x{repeat_count}")
    output_directory = source_path.parent / "predictions"
    write_repeated_video(source_path, video, repeat_count)
    shutil.rmtree(output_directory, ignore_errors=True)
    elapsed_s, memory_mb = whole_command("predict", model, video, "--out", output_directory)
    frame_count = len((output_directory / video.stem / "frames.csv").read_text().splitlines()) - 1
    speed = f"{frame_count / elapsed_s:.1f} a second"
    print(f"{video.name}: {frame_count:,} frames in {elapsed_s:.1f} s, {speed}, {memory_mb:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public data sets")
    parser.add_argument("--localiser", type=Path)
    parser.add_argument("--classifier", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if arguments.localiser:
        if not (source_path := arguments.out / "1080p.mp4").is_file():
            frames = islice(cycle(render_1080p_frames(arguments.data)), 100)
            write_video(source_path, ((index / 50, frame) for index, frame in enumerate(frames)))
        time_prediction(arguments.localiser, source_path, 15)
    if arguments.classifier:
        if not (source_path := arguments.out / "capsule.mp4").is_file():
            files = sorted((arguments.data / "CrohnIPI/imgs").iterdir())[:2500]
            write_video(source_path, ((index / 2, read_image(file)) for index, file in enumerate(files)))
        for repeat_count in (2, 20):
            time_prediction(arguments.classifier, source_path, repeat_count)


if __name__ == "__main__":
    main()
