"""What runs inside a Slurm job."""

import logging
import os
import re
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from submitit import JobEnvironment

from igl.errors import IGLError
from igl.jobs.status import JobQueue, SlurmError, run_slurm_command
from igl.jobs.submission import Submission
from igl.store.files import remove_temporary_files
from igl.store.filesystem import list_files
from igl.store.paths import RESULTS_FILE
from igl.store.records import read_records
from igl.sweep.planning.cell import Cell
from igl.sweep.stages.executor import StageExecutor, write_failures

logger = logging.getLogger(__name__)


def _parse_duration(duration: str) -> int | None:
    """The seconds in Slurm's [days-][hours:]minutes:seconds; None for UNLIMITED and the like."""
    days, _, clock = duration.strip().rpartition("-")
    with suppress(ValueError):
        return int(days or 0) * 86400 + sum(int(p) * 60**i for i, p in enumerate(reversed(clock.split(":"))))
    return None


def _terminate(*_: object) -> None:
    """submitit ignores SIGTERM. Each finished k is stored, so there is nothing to wait for."""
    remove_temporary_files()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


@dataclass
class SlurmTask:
    """One job: the `prepare` stage of a group of cells, or the `measure` stage of each of a batch."""

    stage: str
    cells: list[Cell]
    submission: Submission
    max_num_timeout: int
    max_requeues: int

    def _abort_job(self, cause: str, log: Path) -> None:
        logger.error(cause := f"prepare failed: {cause}" if self.stage == "prepare" else cause)
        write_failures(self.cells, cause, log)
        remove_temporary_files()
        os._exit(1)

    def _requeue_before_timeout(self, job_id: str, log: Path) -> None:
        """Polls, because Slurm's own warning signal may come a minute early."""
        while True:
            try:
                fields = run_slurm_command("squeue", "-h", f"--jobs={job_id}", "--format=%L %l").split()
                remaining, limit = map(_parse_duration, fields)
            except (SlurmError, ValueError):
                time.sleep(10)
                continue
            if limit is None:
                return
            if remaining is None or remaining <= (margin := min(60, limit / 5)):
                break
            time.sleep(min(remaining - margin, max(5, (limit - remaining) / 2)))  # the limit can be changed
        if (count := len(list_files(log.parent, f"{job_id}.timeout-*"))) >= self.max_num_timeout:
            cause = f"job {job_id} hit its time limit {count + 1} times: raise hydra.launcher.timeout_min"
            self._abort_job(cause, log)
        log.with_name(f"{job_id}.timeout-{count}").touch()
        logger.warning("Near the time limit: requeueing")
        run_slurm_command("scontrol", "requeue", job_id)

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, _terminate)
        log = self.submission.get_log_path(job_id := JobEnvironment().job_id)
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) > (limit := self.max_requeues):
            self._abort_job(f"job {job_id} exceeded hydra.launcher.max_requeues={limit}", log)
        threading.Thread(target=self._requeue_before_timeout, args=(job_id, log), daemon=True).start()
        threads = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or "1"
        os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
        executor = StageExecutor(thread_count=int(threads), log=log)
        batches = [self.cells] if self.stage == "prepare" else [[cell] for cell in self.cells]
        if errors := [error for batch in batches if (error := executor.run_stage(self.stage, batch))]:
            raise IGLError("; ".join(map(str, errors)))
        if self.stage == "prepare":
            log.with_name(f"{job_id}.prepared").touch()


def remove_job_pickles(queue: JobQueue) -> None:
    """Remove the files through which submitit passed each ended job its task and got its result."""
    ended = [s for s in queue.submissions.values() if s.id not in queue.alive_ids]
    for submission in [] if queue.error else ended:
        with suppress(OSError):
            for path in list_files(submission.log_directory, "*_submitted.pkl", "*_result.pkl"):
                if not queue.is_active(submission, re.sub(r"(_submitted|_0_result)\.pkl", "", path.name)):
                    path.unlink(missing_ok=True)


def run_collector(out: Path) -> None:
    """The last job of a submission. It stores why jobs died while Slurm still knows, and writes the table."""
    from igl.results.collect import collect

    signal.signal(signal.SIGTERM, _terminate)
    remove_job_pickles(queue := JobQueue(out))
    for record in read_records(out):
        record.write_entries(failures=queue.diagnose_job_failure(record))
    collect(out, out / RESULTS_FILE)
