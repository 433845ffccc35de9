"""Run a plan on this machine: in this process, or in a worker process for each GPU."""

import multiprocessing
import os
import threading
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any

from igl.errors import IGLError
from igl.jobs.submission import HEARTBEAT_TIMEOUT_SECONDS, Submission
from igl.sweep.planning.cell import Cell, group_cells
from igl.sweep.planning.disk import raise_if_disk_too_small
from igl.sweep.planning.plan import Plan
from igl.sweep.runners.progress import Progress
from igl.sweep.stages.executor import StageExecutor, write_failures
from igl.validation import validate_integer

_worker_executor = StageExecutor()  # configured in each worker process


def _initialize_worker(device: str | None, thread_count: int) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _worker_executor.device, _worker_executor.thread_count = device, thread_count
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_worker(stage: str, cells: list[Cell]) -> IGLError | None:
    return _worker_executor.run_stage(stage, cells)


class _LocalRun:
    def __init__(self, cells: list[Cell], submission: Submission) -> None:
        self.groups, self.submission, self.progress = group_cells(cells), submission, Progress(cells)
        self.errors, self.pools = dict[str, IGLError](), dict[int, ProcessPoolExecutor]()
        self.has_ended, self.save_lock = threading.Event(), threading.Lock()

    def save_submission(self) -> None:
        with self.save_lock, suppress(OSError):  # only `igl status` reads it
            self.submission.save()

    def send_heartbeats(self) -> None:
        while not self.has_ended.wait(HEARTBEAT_TIMEOUT_SECONDS / 4):
            self.save_submission()

    def start_cell(self, cell: Cell) -> None:
        self.progress.start_cell(cell)
        self.submission.running.append(cell.key)
        self.save_submission()

    def end_cells(self, cells: list[Cell], error: IGLError | None) -> None:
        for cell in cells:
            self.errors |= {cell.key: error} if error else {}
            self.submission.running = [key for key in self.submission.running if key != cell.key]
            self.progress.end_cell(cell, error is not None)

    def run_in_process(self, executor: StageExecutor) -> None:
        for group in self.groups:
            self.progress.set_status(f"preparing {group[0].descriptions[0]['model']}")
            if error := executor.run_stage("prepare", group):
                self.end_cells(group, error)
                continue
            for cell in group:
                self.start_cell(cell)
                on_point = partial(self.progress.advance, cell)
                self.end_cells([cell], executor.run_stage("measure", [cell], on_point))

    def run_in_workers(self, devices: list[str | None], thread_count: int) -> None:
        """Each worker is its own pool, so that a crash fails only the stage that it was running."""
        idle, queue = list(range(len(devices))), deque(("prepare", group) for group in self.groups)
        running: dict[Future[IGLError | None], tuple[int, str, list[Cell]]] = {}
        while queue or running:
            while queue and idle:
                worker, (stage, cells) = idle.pop(), queue.popleft()
                if worker not in self.pools:
                    context, arguments = multiprocessing.get_context("spawn"), (devices[worker], thread_count)
                    self.pools[worker] = ProcessPoolExecutor(1, context, _initialize_worker, arguments)
                if stage == "measure":
                    self.start_cell(cells[0])
                running[self.pools[worker].submit(_run_in_worker, stage, cells)] = (worker, stage, cells)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, stage, cells = running.pop(future)
                try:
                    error = future.result()
                except BrokenProcessPool:
                    error = IGLError("its worker process was killed or crashed, perhaps for lack of memory")
                    write_failures(cells, str(error), None)
                    del self.pools[worker]
                idle.append(worker)
                if stage == "prepare" and not error:
                    queue.extendleft(("measure", [cell]) for cell in reversed(cells))
                else:
                    self.end_cells(cells, error)


def run_locally(plan: Plan, workers: int | None = None, model: Any = None) -> dict[str, IGLError]:
    """Compute the unfinished cells, on the loaded `model` if given. Returns the errors by cell key."""
    validate_integer("hydra.launcher.workers", 1 if workers is None else workers, 1)
    cells, submission = plan.list_unfinished_cells(), Submission(str(plan.out))
    raise_if_disk_too_small(cells)
    plan.write_attempts(cells, submission.id)
    if not cells:
        return {}
    import torch

    models = [cell.config.model for cell in cells]
    is_assignable = all(model.device in ("auto", "cuda") and not model.device_map for model in models)
    gpu_count, run = torch.cuda.device_count() if is_assignable else 0, _LocalRun(cells, submission)
    worker_count = min(workers or max(gpu_count, 1), len(cells))
    devices = [f"cuda:{index % gpu_count}" if gpu_count else None for index in range(worker_count)]
    try:
        run.save_submission()
        threading.Thread(target=run.send_heartbeats, daemon=True).start()
        if worker_count == 1:
            run.run_in_process(StageExecutor(devices[0], model=model))
        else:
            run.run_in_workers(devices, max(1, torch.get_num_threads() // worker_count))
    finally:
        for pool in run.pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        run.has_ended.set()
        submission.is_closed = True
        run.save_submission()
        run.progress.close()
    return run.errors
