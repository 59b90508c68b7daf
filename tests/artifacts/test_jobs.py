import pytest

from mucosa import InputError
from mucosa.artifacts.job_lifecycle import open_job
from mucosa.artifacts.job_manifest import claim_output_directory


def test_claim_output_directory_accepts_only_the_same_job(tmp_path):
    claim_output_directory(tmp_path, {"command": "train", "recipe": {"lr": 1}})
    claim_output_directory(tmp_path, {"command": "train", "recipe": {"lr": 1}})
    with pytest.raises(InputError, match=r"recipe\.lr was 1 and is now 2"):
        claim_output_directory(tmp_path, {"command": "train", "recipe": {"lr": 2}})


def test_claim_output_directory_gives_a_setting_that_is_not_stored_its_default(tmp_path):
    claim_output_directory(tmp_path, {"command": "train", "recipe": {"lr": 1}})
    claim_output_directory(tmp_path, {"command": "train", "recipe": {"lr": 1, "zoom": [0.6, 1.4]}, "option": None})
    with pytest.raises(InputError, match=r"recipe\.mirror was 0 and is now 0\.5"):
        claim_output_directory(tmp_path, {"command": "train", "recipe": {"lr": 1, "mirror": 0.5}})


def test_open_job_locks_the_directory_and_keeps_the_cache_until_the_job_is_finished(tmp_path):
    manifest = {"command": "pretrain"}
    with open_job(tmp_path, manifest, result_name="result.json") as job:
        (job.cache_directory / "checkpoint").touch()
        with pytest.raises(InputError, match="Another command"), open_job(tmp_path, manifest):
            pass
    with open_job(tmp_path, manifest, result_name="result.json") as job:
        assert (job.cache_directory / "checkpoint").exists() and not job.is_finished
        job.result_file.touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.json", "result.json"]
