"""The lifecycle that every resumable command shares: claim, lock, resume and clean up."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mucosa.artifacts.job_manifest import JOB_FILE, claim_output_directory
from mucosa.errors import InputError
from mucosa.utils.io import TEMPORARY_PREFIX, acquire_locks
from mucosa.utils.progress import log_message

CACHE_DIRECTORY = "cache"


@dataclass(frozen=True)
class JobDirectory:
    path: Path
    cache_directory: Path  # holds what a resumed job needs, and is deleted when the job is finished
    result_file: Path | None  # written last

    @property
    def is_finished(self) -> bool:
        return self.result_file is not None and self.result_file.is_file()

    def remove_temporary_files(self) -> None:
        """Delete the cache directory, and any partial file that a killed attempt left."""
        shutil.rmtree(self.cache_directory, ignore_errors=True)
        for file in list(self.path.rglob(f"{TEMPORARY_PREFIX}*")):
            file.unlink(missing_ok=True)

    @contextmanager
    def release_on_input_error(self) -> Iterator[None]:
        """Free the directory for the corrected command if the block, which precedes all training, refuses its input."""
        try:
            yield
        except InputError:
            if {path.name for path in self.path.iterdir()} <= {JOB_FILE, self.cache_directory.name}:
                self.remove_temporary_files()
                (self.path / JOB_FILE).unlink(missing_ok=True)
            raise


@contextmanager
def open_job(
    output_directory: Path,
    manifest: Mapping[str, object],
    *,
    result_name: str | None = None,
    cache_name: str = CACHE_DIRECTORY,
    is_exclusive: bool = True,
    is_main_process: bool = True,
) -> Iterator[JobDirectory]:
    """Claim and lock `output_directory`, and delete its temporary files if the block finishes the job.

    Args:
        result_name: The file that marks the job as finished. Without one, a block that returns has finished it.
        is_exclusive: False if several commands may work on the job at once, under their own locks.
        is_main_process: Only rank 0 of a distributed job locks and cleans up.
    """
    claim_output_directory(output_directory, manifest)
    result_file = output_directory / result_name if result_name else None
    job = JobDirectory(output_directory, output_directory / cache_name, result_file)
    if job.is_finished and is_main_process:
        log_message(f"{output_directory} is finished already.")
    needs_lock = is_exclusive and is_main_process and not job.is_finished
    with acquire_locks([job.cache_directory / "lock"] if needs_lock else [], str(output_directory)):
        yield job
    if is_main_process and (job.is_finished or result_name is None):
        job.remove_temporary_files()
