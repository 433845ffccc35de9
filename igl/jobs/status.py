"""The state of each cell's job. It queries `squeue`, so it needs no accounting, and it writes nothing."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from igl.errors import IGLError
from igl.jobs.submission import Submission, read_submissions
from igl.store.filesystem import path_exists
from igl.store.records import CellRecord, Entry, read_records

_TERMINAL_STATES = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "hit its time limit: raise hydra.launcher.timeout_min",
    "OUT_OF_MEMORY": "ran out of memory: raise hydra.launcher.mem_gb",
    "FAILED": "was killed or crashed",
    "PREEMPTED": "was preempted and not requeued",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "could not start on its node",
    "DEADLINE": "missed its deadline",
    "COMPLETED": "ended without a result",
    None: "was cancelled or killed",  # no longer in the queue
}
_MAX_JOB_NAMES = 1000  # in one argument of `squeue`


class SlurmError(IGLError):
    """A Slurm command is missing, or failed."""


def run_slurm_command(*command: str) -> str:
    """The stdout of `command`. Raises `SlurmError`."""
    # A user's defaults for these commands would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(command, capture_output=True, errors="replace", env=env, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"cannot run Slurm's {command[0]} on this machine: {error}") from error
    if result.returncode:
        raise SlurmError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def _query_job_states(names: set[str]) -> dict[tuple[str | None, str], str]:
    """By job name and id; the name distinguishes our jobs from later ones with the same id."""
    selection = f"--name={','.join(names)}" if len(names) < _MAX_JOB_NAMES else "--me"
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i %T %j", selection)
    lines = run_slurm_command("squeue", *options).splitlines() if names else []
    rows = [line.split(" ", 2) for line in lines]
    return {(row[2], row[0]): row[1] for row in rows if len(row) == 3 and row[2] in names}


def _format_log_tail(log: Path) -> str:
    with suppress(OSError, IndexError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        return f"; its log ends: {file.read().decode(errors='replace').strip().splitlines()[-1][-300:]}"
    return ""


class ActiveJob(NamedTuple):
    state: str  # running or queued
    job_id: str | None  # None for a local run, or until it is submitted
    submission: Submission


class JobQueue:
    """The jobs of `out`. Create it before reading records: a job saves its result, then ends."""

    def __init__(self, out: Path) -> None:
        self.submissions: dict[str, Submission] = {}
        self.alive_ids: set[str] = set()
        self.states: dict[tuple[str | None, str], str] = {}
        self.error: SlurmError | PermissionError | None = None  # why the states are unknown
        try:
            self.submissions = read_submissions(out)
            self.alive_ids = {key for key, submission in self.submissions.items() if submission.is_alive()}
            self.states = _query_job_states({s.job_name for s in self.submissions.values() if s.job_name})
        except (SlurmError, PermissionError) as error:
            self.error = error

    def is_active(self, submission: Submission, job_id: str) -> bool:
        """Whether a Slurm job is queued or running."""
        return self.states.get((submission.job_name, job_id)) not in _TERMINAL_STATES

    def find_job(self, cell_key: str, submission_id: str) -> ActiveJob | None:
        """The job or process of one submission that has a cell, until it ends."""
        if (submission := self.submissions.get(submission_id)) is None:
            return None
        if (job_id := submission.jobs.get(cell_key, [None])[0]) is None:
            is_active, is_running = submission_id in self.alive_ids, cell_key in submission.running
        else:
            is_running = self.states.get((submission.job_name, job_id)) in ("RUNNING", "COMPLETING")
            is_active = self.is_active(submission, job_id)
        return ActiveJob("running" if is_running else "queued", job_id, submission) if is_active else None

    def find_active_attempts(self, record: CellRecord) -> Iterator[tuple[Entry, ActiveJob]]:
        """The pending attempts that have not failed and have a job, newest first."""
        for attempt in (a for a in record.pending_attempts if a["submission"] not in record.failures):
            if job := self.find_job(record.key, attempt["submission"]):
                yield attempt, job

    def diagnose_job_failure(self, record: CellRecord) -> dict[str, Entry]:
        """The `failures` entry for the newest pending attempt, if its Slurm job ended without writing one."""
        submission = next((self.submissions.get(a["submission"]) for a in record.pending_attempts), None)
        if self.error or submission is None or submission.id in record.failures:
            return {}
        (job_id, prepare_id), role = submission.jobs.get(record.key, (None, None)), "job"
        if job_id is None or self.is_active(submission, job_id):
            return {}
        if prepare_id and not path_exists(submission.get_log_path(job_id)):
            has_started = path_exists(submission.get_log_path(prepare_id))
            has_succeeded = path_exists(submission.log_directory / f"{prepare_id}.prepared")
            if has_started and not has_succeeded and not self.is_active(submission, prepare_id):
                job_id, role = prepare_id, "prepare job"
        log = submission.get_log_path(job_id)
        outcome = _TERMINAL_STATES[self.states.get((submission.job_name, job_id))]
        cause = f"Slurm {role} {job_id} {outcome}{_format_log_tail(log)}"
        return {submission.id: {"cause": cause, "log": str(log) if path_exists(log) else None}}

    def list_active_job_names(self) -> list[str]:
        """The name of each queued or running job. Raises `error` if the states are unknown."""
        if self.error:
            raise self.error
        return [str(name) for (name, _), state in self.states.items() if state not in _TERMINAL_STATES]


def read_cell_statuses(out: Path) -> tuple[list[CellRecord], JobQueue, bool]:
    """The records of `out` with diagnosed job failures added in memory, its queue, and whether any were."""
    queue, has_diagnoses = JobQueue(out), False
    for record in (records := list(read_records(out))):
        record.failures |= (diagnosis := queue.diagnose_job_failure(record))
        has_diagnoses |= bool(diagnosis)
    return records, queue, has_diagnoses


def format_failures(records: Iterable[CellRecord]) -> list[str]:
    """Lines that list the failed cells, grouped by cause."""
    titles = defaultdict(list)
    for record in records:
        failure = record.failure or {"cause": "no result", "log": None}
        details = (f"  cause: {failure['cause']}", *([f"  log: {failure['log']}"] if failure["log"] else []))
        titles[details].append(f"failed: {record.title}")
    return [line for details, lines in titles.items() for line in (*lines, *details)]
