"""Submit a plan as Slurm jobs, and wait for them."""

import logging
import shlex
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

from igl.config.schema import SlurmConfig
from igl.jobs.status import JobQueue, SlurmError, run_slurm_command
from igl.jobs.submission import Submission
from igl.store.paths import RESULTS_FILE
from igl.store.records import CellRecord
from igl.sweep.planning.cell import Cell, group_cells
from igl.sweep.planning.disk import find_missing_cache_files, raise_if_disk_too_small
from igl.sweep.planning.plan import Plan
from igl.sweep.runners import sbatch
from igl.sweep.runners.progress import Progress
from igl.sweep.runners.slurm_task import SlurmTask, remove_job_pickles, run_collector

ActiveJobs = dict[str, list[str]]  # cell key -> the ids of its jobs for earlier requests
logger = logging.getLogger(__name__)


def _format_dependency(kind: str, job_ids: list[str]) -> list[str]:
    """A dependency on the whole arrays that the jobs belong to."""
    return [":".join([kind, *sorted({job_id.partition("_")[0] for job_id in job_ids})])] if job_ids else []


def _submit_cells(cells: list[Cell], config: SlurmConfig, submission: Submission, active: ActiveJobs) -> str:
    """Returns the collector's job id."""
    out, shared = (
        Path(submission.out),
        (replace(submission, jobs={}), config.max_num_timeout, config.max_requeues),
    )
    submit, job_size = partial(sbatch.submit_tasks, submission), config.cells_per_job
    max_size = sbatch.get_max_array_size()
    all_ids = [job_id for job_ids in active.values() for job_id in job_ids]
    layout = [(group, list(batched(batched(group, job_size), max_size))) for group in group_cells(cells)]
    parallelism = max(1, config.array_parallelism // sum(len(arrays) for _, arrays in layout))
    for group, arrays in layout:
        dependency = _format_dependency("afterany", [j for cell in group for j in active[cell.key]])
        prepare_id = None
        if find_missing_cache_files(group):
            resources = sbatch.override_resources(config, config.prepare)
            (prepare_id,) = submit([SlurmTask("prepare", group, *shared)], resources, dependency=dependency)
            dependency = _format_dependency("afterok", [prepare_id])
            all_ids.append(prepare_id)
        for array in arrays:
            tasks = [SlurmTask("measure", list(batch), *shared) for batch in array]
            all_ids += (job_ids := submit(tasks, config, dependency=dependency, parallelism=parallelism))
            for job_id, batch in zip(job_ids, array, strict=True):
                submission.jobs |= {cell.key: [job_id, prepare_id] for cell in batch}
            submission.save()
    resources, dependency = sbatch.get_collector_resources(config), _format_dependency("afterany", all_ids)
    return submit([partial(run_collector, out)], resources, dependency=dependency, gpus=False)[0]


def _record_and_submit(plan: Plan, cells: list[Cell], config: SlurmConfig, active: ActiveJobs) -> str | None:
    submission = Submission(str(plan.out))
    if not cells:
        plan.write_attempts(cells, submission.id)
        return None
    submission.job_name = f"{config.name}-{submission.id}"
    try:
        submission.save()
        plan.write_attempts(cells, submission.id)
        return _submit_cells(cells, config, submission, active)
    except BaseException:
        with suppress(SlurmError):  # a partial submission would have no collector
            run_slurm_command("scancel", f"--name={submission.job_name}")
        submission.jobs = {}
        raise
    finally:
        submission.is_closed = True
        submission.save()


def _wait_for_cells(plan: Plan, cells: list[Cell]) -> None:
    submission_ids = {c.key: {a["submission"] for a in plan.records[c.key].pending_attempts} for c in cells}
    progress, waiting, start_time = Progress(cells), {cell.key: cell for cell in cells}, time.monotonic()
    try:
        while waiting:
            queue, states = JobQueue(plan.out), Counter[str]()
            for key, cell in list(waiting.items()):
                found = [queue.find_job(key, submission_id) for submission_id in submission_ids[key]]
                jobs = [job for job in found if job and job.submission.job_name]
                state, record = max((job.state for job in jobs), default=None), plan.records[key]
                if state != "queued":  # thousands of queued cells are not read on each poll
                    known, record = record.points.keys(), CellRecord.read(cell.directory)
                    plan.records[key] = record
                    for _ in (p for name, p in record.points.items() if name not in known and p["is_full"]):
                        progress.advance(cell)
                is_unfinished = state is None and bool(plan.list_unsatisfied_requests(cell))
                if state or (queue.error and is_unfinished and not record.failure):
                    states[state or "unknown"] += 1
                else:
                    with suppress(OSError):  # the failure may be a full disk
                        record.write_entries(failures=queue.diagnose_job_failure(record))
                    progress.end_cell(waiting.pop(key), is_unfinished)
            counts = ", ".join(f"{count} {state}" for state, count in states.items())
            progress.set_status(str(queue.error or counts))
            progress.bar.update(0)
            time.sleep(min(5, 1 + (time.monotonic() - start_time) / 120) if waiting else 0)
    finally:
        progress.close()


def run_on_slurm(plan: Plan, config: SlurmConfig) -> bool:
    """Submit the requests that are neither satisfied nor queued. Returns False if it left jobs running."""
    sbatch.validate_log_directory(plan.out)
    if (queue := JobQueue(plan.out)).error:
        raise queue.error
    remove_job_pickles(queue)
    plan.read_records()  # so that they are newer than the queue's state
    unfinished, cells, active = plan.list_unfinished_cells(), [], {}
    for cell in unfinished:
        # A local run on another host may have died undetected, and sharing a cell with a live one is safe.
        pairs = [p for p in queue.find_active_attempts(plan.records[cell.key]) if p[1].submission.job_name]
        active[cell.key] = [job.job_id for _, job in pairs if job.job_id]
        queued = [a["request"] for a, _ in pairs]
        cells += [cell] if any(vars(r) not in queued for r in plan.list_unsatisfied_requests(cell)) else []
    raise_if_disk_too_small(cells)
    collector_id, out = _record_and_submit(plan, cells, config, active), shlex.quote(str(plan.out))
    active_count, done_count = len(unfinished) - len(cells), len(plan.cells) - len(unfinished)
    logger.info(f"Submitted {len(cells)} cells; {active_count} already under way, {done_count} done")
    hint = f"The jobs continue. Watch them with `igl status {out}`, or stop them with `igl cancel {out}`"
    if unfinished and config.detach:
        logger.info(f"{hint}\nResults will be in {plan.out / RESULTS_FILE}")
        return False
    if unfinished:
        try:
            _wait_for_cells(plan, unfinished)
        except KeyboardInterrupt:
            logger.warning(hint)
            raise SystemExit(130) from None
        if collector_id:  # this process collects at once, instead of waiting in the queue
            with suppress(SlurmError):
                run_slurm_command("scancel", collector_id)
        remove_job_pickles(JobQueue(plan.out))
    return True
