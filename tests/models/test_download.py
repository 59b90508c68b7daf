import os
import subprocess
import sys

import pytest

from mucosa import InputError
from mucosa.models.encoders.spec import EncoderSpec

DOWNLOAD = """
from mucosa.models.encoders.spec import EncoderSpec
from huggingface_hub import constants
EncoderSpec.resolve("resnet18.a1_in1k").build(64)
assert constants.HF_HUB_DISABLE_TELEMETRY
"""


@pytest.mark.skipif("CI" not in os.environ, reason="needs Hugging Face; set CI=true to run it")
def test_download_fills_an_empty_cache_despite_huge_timeouts(tmp_path):
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    environment = os.environ | timeouts | {"HF_HUB_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", DOWNLOAD], env=environment, check=True, timeout=600)
    assert len(list(tmp_path.rglob("model.safetensors"))) == 1


def test_download_failure_names_the_underlying_error(monkeypatch):
    def fail_download(*arguments):
        raise ConnectionError("proxy refused the connection")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(InputError, match="ConnectionError: proxy refused the connection"):
        EncoderSpec.resolve("resnet18.a1_in1k").build(64)
