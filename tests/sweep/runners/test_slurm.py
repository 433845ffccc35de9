"""Sweeps on real Slurm daemons, with no accounting and no network, in a one-node sandbox."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import FAULTY_ARM, ROOT, assert_same_results, quote_override, wait_until
from released import copy_project, read_record

from igl.results import load

SLURM = ("hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1")
DETACHED = (*SLURM, "hydra.launcher.detach=true")
SANDBOX = ROOT / "tests" / "slurm-sandbox.sh"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip")

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture(scope="module")
def cluster():
    missing = [
        name for name in PROGRAMS if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    ]
    if missing or os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"the Slurm tests need {', '.join(missing) or 'root'}"
        )
    with (
        tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        subprocess.run(
            [SANDBOX, "start", directory],
            check=True,
            env=os.environ | {"SANDBOX_MAX_ARRAY_SIZE": "3", "SANDBOX_CPUS": "4"},
        )
        patch.setenv("PATH", f"{directory}/bin:{os.environ['PATH']}")
        patch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
        yield
        subprocess.run([SANDBOX, "stop", directory], check=True)


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    run_slurm("scancel", "--me")
    run_slurm("scontrol", "update", "PartitionName=main", "State=UP")
    wait_for_empty_queue()


def run_slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def list_jobs(*options, form="%i"):
    return run_slurm("squeue", "-h", "-r", "-o", form, *options).splitlines()


def wait_for_empty_queue():
    wait_until(lambda: not list_jobs(), 240)


def pause_partition():
    run_slurm("scontrol", "update", "PartitionName=main", "State=DOWN")


def resume_partition():
    run_slurm("scontrol", "update", "PartitionName=main", "State=UP")
    wait_for_empty_queue()


def wait_for_blocked_jobs(fault_directory, count):
    """The process and job ids of the cells that the arm is holding."""
    wait_until(lambda: len([path for path in fault_directory.glob("blocked-*") if path.read_text()]) >= count)
    return wait_until(
        lambda: (
            (
                found := [
                    (int(p.name.removeprefix("blocked-")), p.read_text())
                    for p in fault_directory.glob("blocked-*")
                ]
            )
            and all(j for _, j in found)
            and found
        )
    )


def clear_blocked_markers(fault_directory):
    for path in fault_directory.glob("blocked-*"):
        path.unlink()


def read_scripts(out):
    return [
        path.read_text()
        for path in sorted(out.glob("slurm/*/*_submission.sh"), key=lambda p: int(p.name.split("_")[0]))
    ]


def test_a_sweep_equals_the_local_one_across_several_arrays(cli, fault_directory, monkeypatch):
    cells = (*FAULTY_ARM[:2], "arm=faulty,random", "layer=0,1,2,3")
    expected = cli.run(*cells, quote_override("out", cli.directory / "local"))
    (fault_directory / "calls").unlink()
    # As inside salloc, with a user's own defaults, and in a directory that holds another igl.
    inherited = {
        "SLURM_JOB_ID": "9999",
        "SLURM_MEM_PER_CPU": "1",
        "SLURM_NTASKS": "7",
        "SLURM_ARRAY_JOB_ID": "5",
        "SLURM_ARRAY_TASK_ID": "5",
    }
    for name, value in {
        **inherited,
        "SBATCH_PARTITION": "urgent",
        "SBATCH_JOB_NAME": "mine",
        "SQUEUE_PARTITION": "none",
    }.items():
        monkeypatch.setenv(name, value)
    (cli.directory / "igl").mkdir()
    (cli.directory / "igl" / "__init__.py").write_text("raise SystemExit('the wrong igl')")
    monkeypatch.chdir(cli.directory)
    cli.out = cli.directory / 'it\'s "a" $(touch pwned) `touch pwned` #é; &'
    settings = ("hydra/launcher=slurm", "hydra.launcher.cpus_per_task=2", "hydra.launcher.cells_per_job=2")
    assert_same_results(expected, cli.run(*cells, *settings, "hydra.launcher.comment='a; touch pwned'"))
    monkeypatch.delenv("SQUEUE_PARTITION")
    assert [script.count("#SBATCH --array") for script in read_scripts(cli.out)] == [
        0,
        1,
        0,
        0,
    ]  # prepare, 3 + 1, collect
    assert {line.split()[2] for line in (fault_directory / "calls").read_text().splitlines()} == {"2"}
    assert set(list_jobs("-t", "all", form="%P")[-1:]) == {"urgent"} and not list(
        cli.directory.rglob("pwned")
    )
    assert "Submitted 0 cells" in cli.sweep(*cells, *settings).text and len(read_scripts(cli.out)) == 4
    assert not list(cli.out.rglob("*.pkl"))


def test_failures_are_failed_jobs_and_the_collector_still_runs(cli):
    assert cli.sweep(*FAULTY_ARM, "arm.fault=raises,wide,none", *DETACHED).status == 0
    wait_for_empty_queue()
    assert len(list(cli.out.rglob("*.pkl"))) == 2  # the collector's own
    cells = cli.read_table().drop_duplicates("cell").set_index("arm.fault")
    assert cells["status"].to_dict() == {"none": "done", "raises": "failed", "wide": "failed"}
    log = Path(cells.loc["raises", "log"])
    assert "Traceback" in log.read_text() and "asked to fail" in log.read_text()
    assert list_jobs("-t", "all", "-j", log.name.removesuffix("_0_log.out"), form="%T") == ["FAILED"]
    summary = cli.expect_error(
        *FAULTY_ARM, "arm.fault=raises,wide,none", *SLURM, "hydra.launcher.cells_per_job=2"
    )
    assert (
        "Submitted 2 cells" in summary and "ZeroDivisionError" in summary and "only k real numbers" in summary
    )


def test_a_failed_prepare_ends_its_dependants_and_says_why(cli, model_directory):
    cli.model = shutil.copytree(model_directory, cli.directory / "m")
    os.truncate(cli.model / "model.safetensors", 999)
    cli.sweep("layer=0,1", *DETACHED)
    wait_for_empty_queue()
    assert cli.read_table()["error"].str.startswith("prepare failed").tolist() == [True, True]
    killed = cli.expect_error("layer=0,1", *SLURM, "hydra.launcher.prepare.setup=['kill -9 $$']")
    assert "Slurm prepare job" in killed and "killed" in killed


def test_a_queued_sweep_is_frozen_and_not_submitted_twice(cli, corpus):
    conf = cli.directory / "conf"
    (conf / "arm").mkdir(parents=True)
    (conf / "arm" / "mine.yaml").write_text("_target_: igl.arms.PCA")
    cli.corpus = Path(shutil.copy(corpus, cli.directory))
    cells = ("--config-dir", str(conf), "arm=mine", "layer=0,1")
    expected = cli.run(*cells, quote_override("out", cli.directory / "local"))
    pause_partition()
    assert "Submitted 2 cells" in cli.sweep(*cells, *DETACHED).text
    jobs = list_jobs()
    assert (
        "Submitted 0 cells; 2 already under way" in cli.sweep(*cells, *DETACHED).text and list_jobs() == jobs
    )
    assert "2 queued" in cli.invoke("status", cli.out).text
    (conf / "arm" / "mine.yaml").write_text("_target_: igl.arms.Random")
    cli.corpus.write_text("gone")
    shutil.rmtree(cli.out / "cache")
    resume_partition()
    assert_same_results(expected, cli.read_table())


def test_ctrl_c_leaves_the_jobs_and_cancel_takes_only_this_directorys(cli):
    pause_partition()
    cli.sweep(*DETACHED, quote_override("out", cli.directory / "other"))
    others = list_jobs()
    process = cli.start(*SLURM, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    wait_until(lambda: "left" in process.stdout.readline())
    process.send_signal(signal.SIGINT)
    text = process.communicate()[0]
    assert (
        "The jobs continue" in text
        and "igl status" in text
        and "igl cancel" in text
        and "Traceback" not in text
    )
    copy = shutil.copytree(cli.out, cli.directory / "copy")
    assert "Cancelled 0 jobs" in cli.invoke("cancel", copy).text and len(list_jobs()) == 6
    assert "Cancelled 3 jobs" in cli.invoke("cancel", cli.out).text
    assert sorted(list_jobs()) == sorted(others) and "cancelled" in cli.invoke("status", cli.out).text


def test_format_1_job_record_is_read_and_cancelled(cli):
    out = copy_project(cli.directory / "project") / "queued"
    (path,) = (out / "jobs").iterdir()
    record = read_record(path)

    def submit_job(name, *options):
        return run_slurm(
            "sbatch", "--parsable", "--hold", f"--job-name={name}", *options, "--wrap=true"
        ).strip()

    # The release's prepare job, array and collector. Only their ids are this cluster's.
    name = record["job_name"]
    job_ids = {"1": submit_job(name), "2": submit_job(name, "--array=0-1"), "3": submit_job(name)}
    unrelated_job = submit_job("igl-unrelated")
    jobs = {
        cell: [job_ids[task[0]] + task[1:], job_ids[prepare]]
        for cell, (task, prepare) in record["jobs"].items()
    }
    path.write_text(json.dumps(record | {"jobs": jobs}))
    assert "2 queued" in cli.invoke("status", out).text
    log = out / "slurm" / record["id"] / f"{job_ids['2']}_0_0_log.out"
    log.parent.mkdir(parents=True)
    log.write_text("the last line")
    assert "Cancelled 4 jobs" in cli.invoke("cancel", out).text
    assert list_jobs() == [unrelated_job]
    status = cli.invoke("status", out).text
    assert "cancelled" in status and "the last line" in status and str(log) in status
    assert set(load(out)["status"]) == {"failed"}
    assert {path.name for path in out.glob("cells/*/*")} == {"cell.json"}  # reading writes nothing


def test_settings_reach_slurm_and_the_collector_asks_for_no_gpu(cli):
    from igl.config.schema import SlurmConfig
    from igl.sweep.runners.sbatch import get_collector_resources

    conf = cli.directory / "lab" / "hydra" / "launcher"
    conf.mkdir(parents=True)
    (conf / "lab.yaml").write_text(
        "defaults: [slurm_cpu, _self_]\ncpus_per_task: 2\nmem_gb: 1.5\ntimeout_min: 7\narray_parallelism: 1\n"
        "account: lab\nadditional_parameters: {nice: 5}\nprepare: {mem_gb: 3, cpus_per_task: 3}"
    )
    pause_partition()
    cli.sweep(
        "--config-dir",
        str(cli.directory / "lab"),
        "hydra/launcher=lab",
        "hydra.launcher.detach=true",
        "layer=0,1",
    )
    prepare, first, _, collector = list_jobs("--sort=i", form="%c %m %l %a %y %E")
    assert prepare.startswith("3 3G 7:00 lab 5") and first.startswith("2 1.50G 7:00 lab 5 afterok")
    assert (
        collector.startswith("1 1.50G 15:00 lab 5 afterany") and "--array=0-1%1" in read_scripts(cli.out)[1]
    )
    resources = get_collector_resources(
        SlurmConfig(gpus_per_node=1, gres="gpu:1", additional_parameters={"gpus": 1})
    )
    assert not (resources.gpus_per_node or resources.gres or resources.additional_parameters)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("hydra.launcher.partition=nowhere", "nvalid partition"),
        ("hydra.launcher.collect.partition=nowhere", "nvalid partition"),
        ("hydra.launcher.gpus_per_node=1", "Slurm refused"),
        ("hydra.launcher.timeout_min=soon", "timeout_min"),
        ("hydra.launcher.partiton=main", "partiton"),
        ('hydra.launcher.comment="a\ntouch pwned"', "control character"),
        ("out=/tmp/100%j", "cannot write logs"),
    ],
)
def test_a_refused_submission_leaves_no_job(cli, override, cause):
    pause_partition()
    assert (
        cause in cli.expect_error(*SLURM, override, quote_override("cache", cli.directory / "cache"))
        and not list_jobs()
    )


def test_a_refused_submission_leaves_finished_cells_as_they_were(cli):
    expected = cli.run()
    cli.expect_error(*SLURM, "grid.ks=[16]", "hydra.launcher.partition=nowhere")
    cli.invoke("collect", cli.out)
    assert_same_results(expected, cli.read_table())


def test_out_of_memory_is_reported(cli, fault_directory):
    (fault_directory / "allocate-32").touch()
    text = cli.expect_error(*FAULTY_ARM, *SLURM, "hydra.launcher.mem_gb=1.5")
    assert "memory" in text and "_log.out" in text and list(cli.read_table()["k"]) == [8]


def test_requeues_are_bounded(cli, fault_directory):
    (fault_directory / "block-32").touch()
    cli.sweep(*FAULTY_ARM, *DETACHED, "hydra.launcher.max_requeues=0")
    run_slurm("scontrol", "requeue", wait_for_blocked_jobs(fault_directory, 1)[0][1])
    wait_for_empty_queue()
    assert "max_requeues=0" in cli.read_table()["error"][0]


def test_one_rerun_repairs_kills_preemption_cancels_and_timeouts(cli, fault_directory):
    cells = (*FAULTY_ARM, "layer=all", "grid.ks=[8,16,32]")
    expected = cli.run(*cells, quote_override("out", cli.directory / "local"))
    (fault_directory / "calls").unlink()
    (fault_directory / "block-16").touch()
    process = cli.start(*cells, *SLURM, "hydra.launcher.max_num_timeout=1")
    (killed, _), (_, cancelled), (_, timed_out), (_, survivor) = wait_for_blocked_jobs(fault_directory, 4)

    os.kill(killed, signal.SIGKILL)
    run_slurm("scancel", get_task_id(cancelled))
    started = time.monotonic()
    wait_until(lambda: "2 failed" in cli.invoke("status", cli.out).text)
    assert time.monotonic() - started < 30  # with accounting alone it would take minutes, or for ever

    run_slurm("sbatch", "-p", "urgent", "-c", "4", "-o", "/dev/null", "--wait", "--wrap", "true")
    clear_blocked_markers(fault_directory)
    assert {job for _, job in wait_for_blocked_jobs(fault_directory, 2)} == {
        timed_out,
        survivor,
    }  # both were preempted, and came back

    run_slurm("scontrol", "update", f"JobId={get_task_id(timed_out)}", "TimeLimit=1")
    wait_until(lambda: "3 failed" in cli.invoke("status", cli.out).text, 300)
    (fault_directory / "block-16").unlink()
    summary = process.communicate()[0]
    assert process.returncode == 1 and all(
        cause in summary for cause in ("killed", "cancelled", "time limit 2 times")
    )
    assert cli.read_table().groupby("status")["cell"].nunique().to_dict() == {"done": 1, "failed": 3}

    assert_same_results(expected, cli.run(*cells, *SLURM))
    calls = [tuple(line.split()[:2]) for line in (fault_directory / "calls").read_text().splitlines()]
    assert {calls.count(call) for call in calls if call[1] != "16"} == {4}  # once for each of the four chunks


def get_task_id(job):
    return next(line.split()[1] for line in list_jobs(form="%A %i") if line.split()[0] == job)


def test_workers_run_the_submitters_clone(cli):
    clone = cli.directory / "clone"
    shutil.copytree(ROOT / "igl", clone / "igl")
    init = clone / "igl" / "__init__.py"
    init.write_text(init.read_text().replace('__version__ = "', '__version__ = "clone-'))
    subprocess.run([sys.executable, "-m", "igl", *cli.get_arguments(*SLURM)], cwd=clone, check=True)
    assert cli.read_table()["igl_version"].str.startswith("clone-").all()
