"""The record of one run of a sweep."""

import os
import socket
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from igl.store.files import UnreadableError, read_json, write_json
from igl.store.filesystem import list_files

HEARTBEAT_TIMEOUT_SECONDS = 600  # after which a process on another host counts as dead


@dataclass
class Submission:
    """Which process or Slurm job has which cell. The field names are stored."""

    out: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    job_name: str | None = None  # ends with `id`; None for a local run
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    saved: float = 0  # the time of the last heartbeat
    is_closed: bool = False  # every job is submitted, or the local run has ended
    jobs: dict[str, list[str | None]] = field(default_factory=dict)  # cell -> [its job, its prepare job]
    running: list[str] = field(default_factory=list)  # the cells that a local run is computing

    def save(self) -> None:
        """Write the record, which is also a heartbeat."""
        self.saved = time.time()
        write_json(Path(self.out, "jobs", f"{self.id}.json"), vars(self))

    @property
    def log_directory(self) -> Path:
        return Path(self.out, "slurm", self.id)

    def get_log_path(self, job_id: str) -> Path:
        """The file of a job's stdout and stderr, as submitit names it."""
        return self.log_directory / f"{job_id}_0_log.out"

    def is_alive(self) -> bool:
        """Whether the process is still submitting jobs or computing cells."""
        if self.is_closed or self.host != socket.gethostname():
            return not self.is_closed and time.time() < self.saved + HEARTBEAT_TIMEOUT_SECONDS
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True


def read_submissions(out: Path) -> dict[str, Submission]:
    """The submissions of `out` by id; not those of a directory that it was copied from.

    Raises `PermissionError` for an inaccessible record, and skips a corrupt one.
    """
    submissions = []
    for path in list_files(out / "jobs", "*.json"):
        try:
            submissions.append(Submission(**read_json(path)))
        except (UnreadableError, TypeError) as error:
            if isinstance(error, PermissionError):
                raise
    return {submission.id: submission for submission in submissions if Path(submission.out) == out.resolve()}
