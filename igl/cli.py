"""The `igl` command. Each subcommand imports only what it needs, so that all of them start quickly."""

import argparse
import logging
import sys
from collections import Counter
from pathlib import Path

from igl import IGLError, __version__


def _show_status(arguments: argparse.Namespace) -> None:
    from igl.jobs.status import format_failures, read_cell_statuses

    (records, queue, _), counts, failed, lines = read_cell_statuses(arguments.out), Counter[str](), [], []
    for record in records:
        state = max((job.state for _, job in queue.find_active_attempts(record)), default=None)
        counts[state or record.status] += 1
        if state == "running":
            count = sum(point["is_full"] for point in record.points.values())
            lines.append(f"running: {record.title} ({count} k saved)")
        elif state is None and record.failure:
            failed.append(record)
        if state is None and record.status == "done" and record.pending_attempts:
            request = record.pending_attempts[0].get("command") or record.title
            lines.append(f"done, with an unfinished later request: {request}")
    names = ("done", "running", "queued", "failed", "missing")
    header = f"{len(records)} cells: " + ", ".join(f"{counts[name]} {name}" for name in names)
    print(header, *lines, *format_failures(failed), sep="\n")
    if queue.error and counts["missing"]:
        print(f"Missing cells may be queued or running: {queue.error}")


def _cancel_jobs(arguments: argparse.Namespace) -> None:
    from igl.jobs.status import read_cell_statuses, run_slurm_command

    for name in set(names := read_cell_statuses(arguments.out)[1].list_active_job_names()):
        run_slurm_command("scancel", f"--name={name}")
    print(f"Cancelled {len(names)} jobs. Finished k are kept, and the same sweep resumes from them")


def _collect_results(arguments: argparse.Namespace) -> None:
    from igl.results.collect import collect
    from igl.store.filesystem import is_file
    from igl.store.paths import RESULTS_FILE

    first = arguments.out[0]
    # A directory's own table is rebuilt by its next sweep, which would drop the rows of other sources.
    name = RESULTS_FILE if len(arguments.out) == 1 and not is_file(first) else "merged.parquet"
    target = arguments.output or (first.parent if is_file(first) else first) / name
    if target.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".xlsx"):
        raise IGLError(f"igl collect writes parquet, not {target.suffix}: convert it with pandas afterwards")
    cells = collect(arguments.out, target).drop_duplicates("cell")
    counts = ", ".join(f"{count} {status}" for status, count in Counter(cells["status"]).items())
    print(f"{len(cells)} cells: {counts}\nResults: {target}")


def _write_report(arguments: argparse.Namespace) -> None:
    from igl.results.report import write_report

    print(f"Report: {write_report(arguments.out, arguments.output, arguments.tolerance)}")


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _create_parser() -> argparse.ArgumentParser:
    description = "How many dimensions does each layer of a causal language model need?"
    parser = argparse.ArgumentParser(prog="igl", description=description)
    parser.add_argument("--version", action="version", version=f"igl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("sweep", help="measure layers and arms; see `igl sweep --help`")

    def add_command(name: str, run: object, text: str, default_output: str = "") -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        nargs = "+" if default_output else None
        command.add_argument("out", type=_parse_path, nargs=nargs, metavar="OUT", help="a sweep's directory")
        if default_output:
            command.add_argument("-o", "--output", type=_parse_path, help=f"default: {default_output}")
        command.set_defaults(run=run)
        return command

    add_command("status", _show_status, "count a directory's cells by state, and say why any failed")
    add_command("cancel", _cancel_jobs, "cancel a directory's Slurm jobs")
    add_command("collect", _collect_results, "merge into one parquet file", "OUT/{results,merged}.parquet")
    report = add_command("report", _write_report, "write an HTML report and its figures", "OUT/report.html")
    report.add_argument("--tolerance", type=float, help="of the answer; default: 1.10 if it was swept")
    return parser


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr if record.levelno > logging.INFO else None, flush=True)


def main(argv: list[str] | None = None) -> int:
    """Run the command line `argv`, by default this process's, and return its exit status."""
    argv, logger = sys.argv[1:] if argv is None else argv, logging.getLogger("igl")
    handler = _ConsoleHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        if argv[:1] == ["sweep"]:
            from igl.sweep.hydra_app import run_command_line

            run_command_line(argv[1:])
        else:
            (arguments := _create_parser().parse_args(argv)).run(arguments)
    except (IGLError, OSError) as error:
        print(f"igl: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("igl: interrupted. The same command resumes from the finished k", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
