"""PraNet's six metrics against PySODMetrics: values and CPU time.

PySODMetrics pins an old NumPy, so install it apart and put that directory on PYTHONPATH:
pip install --no-deps --target DIR pysodmetrics scikit-image lazy_loader
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
import py_sod_metrics as peer

from mucosa.metrics.pranet import PranetMetrics, compute_pranet_metrics


def score_with_peer(truth, probability_map):
    handlers = {"dice": peer.DICEHandler(True, False), "iou": peer.IOUHandler(True, False)}
    measures = [peer.FmeasureV2(handlers), peer.WeightedFmeasure(), peer.Smeasure(), peer.Emeasure(), peer.MAE()]
    results = {}
    for measure in measures:
        measure.step(probability_map, truth)
        results |= measure.get_results()
    overlaps = [results[name]["dynamic"].mean() for name in handlers]
    return [*overlaps, results["wfm"], results["sm"], results["em"]["curve"].mean(), results["mae"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path)
    parser.add_argument("masks", type=Path)
    options = parser.parse_args()
    mask_files = {path.stem: path for path in options.masks.iterdir()}
    scores, durations_s = {compute_pranet_metrics: [], score_with_peer: []}, np.zeros(2)
    for path in sorted(options.maps.iterdir()):
        mask = (cv2.imread(mask_files[path.stem], cv2.IMREAD_GRAYSCALE) > 128) * np.uint8(255)
        resized = cv2.resize(cv2.imread(path, cv2.IMREAD_GRAYSCALE), mask.shape[::-1])
        for index, (function, rows) in enumerate(scores.items()):
            start_time = time.process_time()
            rows.append(function(mask, resized))
            durations_s[index] += time.process_time() - start_time
    values, references = (np.array(rows).T for rows in scores.values())
    for name, value, reference in zip(PranetMetrics._fields, values, references, strict=True):
        difference = np.abs(value - reference).max()
        print(f"{name}: {value.mean():.4f}, PySODMetrics {reference.mean():.4f}, worst frame {difference:.0e}")
    print(f"{durations_s[0]:.1f} s, PySODMetrics {durations_s[1]:.1f} s ({durations_s[1] / durations_s[0]:.1f}x)")
