import pytest
import torch

from mucosa import InputError
from mucosa.models.device import DeviceConfig


@pytest.fixture
def mock_gpus(monkeypatch):
    def set_gpus(count, error=None):
        ones = torch.ones

        def run_kernel(size, device):
            if device.type == "cuda" and error:
                raise RuntimeError(error)
            return ones(size)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch, "ones", run_kernel)

    return set_gpus


@pytest.mark.parametrize(("visible_count", "index"), [(1, 0), (4, 3)])
def test_detect_gives_a_slurm_task_a_gpu_that_it_can_see(mock_gpus, monkeypatch, visible_count, index):
    mock_gpus(visible_count)
    monkeypatch.setenv("SLURM_LOCALID", "3")
    assert DeviceConfig.detect(precision="fp32").device == torch.device("cuda", index)


def test_detect_skips_a_gpu_that_pytorch_has_no_kernels_for(mock_gpus, capsys):
    mock_gpus(1, "no kernel image is available")
    assert DeviceConfig.detect().is_cpu
    assert "no kernel image" in capsys.readouterr().err
    with pytest.raises(InputError, match="no kernel image"):
        DeviceConfig.detect("cuda")
