"""The working directory that release 0.1.0 wrote; see `format_1/README.md`."""

import json
import shlex
import shutil

from helpers import ROOT

PROJECT = ROOT / "tests" / "format_1" / "project"
ORIGINAL_DIRECTORY = "/tmp/project"
COMMANDS = [shlex.split(line)[1:] for line in (PROJECT / "commands.txt").read_text("utf-8").splitlines()]
FAILING_COMMAND = [*COMMANDS[-1][:-2], "arm.power=0", *COMMANDS[-1][-2:]]


def read_record(path):
    return json.loads(path.read_bytes())


def copy_project(directory):
    """A copy whose records hold its own absolute path, as if the release had run in `directory`."""
    shutil.copytree(PROJECT, directory)
    escaped_directory = json.dumps(str(directory.resolve()), ensure_ascii=False)[1:-1]
    for path in directory.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(ORIGINAL_DIRECTORY.encode(), escaped_directory.encode()))
    return directory
