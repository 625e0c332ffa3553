"""The built package, as a user has it: outside the checkout, read-only, and without extras."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import FLIGHTS, GD, ROOT, write_config
from packaging.requirements import Requirement

import snowglm

FOLDERS = {"interfaces": "snowglm", "learner": "snowglm/learner", "pipeline": "snowglm/pipeline"}
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == status, result.stderr
    return result


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def required_by(distribution):
    """All that installing it brings, without extras."""
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield (required := importlib.metadata.distribution(requirement.name))
            yield from required_by(required)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel, built from a git URL, and beside it links to just its declared dependencies."""
    source, wheels, site = map(tmp_path_factory.mktemp, ["source", "wheels", "site"])
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]:
        run(*git, *command)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", wheels, f"git+{source.as_uri()}")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, *wheels.iterdir())

    libraries = tmp_path_factory.mktemp("libraries")
    [own] = importlib.metadata.distributions(path=[str(site)])
    for name in {file.parts[0] for one in required_by(own) for file in one.files} - {".."}:
        (libraries / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    for folder in [path for path in site.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()  # In the way even of root, whom modes don't stop.
        folder.chmod(0o555)
    return site, libraries


@pytest.fixture
def python(installed, tmp_path):
    """Runs in a user's folder, whose own modules have the names of the project's folders."""
    for name in FOLDERS:
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(map(str, installed))}

    def call(*arguments, status=0):
        return run(sys.executable, "-S", *arguments, status=status, cwd=tmp_path, env=environment)

    return call


def test_the_wheel_holds_every_file_under_one_import_name(installed):
    sources = {
        package / path for folder, package in FOLDERS.items() for path in files_in(ROOT / folder)
    }
    site, _ = installed
    packed = {"snowglm" / path for path in files_in(site / "snowglm")}
    assert not {path for path in sources ^ packed if "__pycache__" not in path.parts}
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"snowglm", "bin"}


def test_the_main_job_runs_and_compiles_just_once(installed, python, tmp_path):
    site, _ = installed
    before = files_in(site)
    job = write_config(tmp_path / "job.toml", data=FLIGHTS, learner=GD, run={"output": "run"})
    assert "Compiling" in python(site / "bin/snowglm", "train", job).stderr
    again = python("-X", "importtime", "-m", "snowglm", "train", job, "--set=run.output=b").stderr
    assert "Compiling" not in again
    assert "numba" not in again
    here = snowglm.train({"data": FLIGHTS, "learner": GD})
    assert snowglm.load(tmp_path / "run").weights == here.weights
    assert files_in(site) == before

    script = "import pipeline, snowglm; print(pipeline.OWNER, snowglm.load('run').metrics)"
    assert python("-c", script).stdout == f"user {here.metrics}\n"


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("sklearn", ["-c", "import snowglm.sklearn"]),
        ("beam", ["-c", "import snowglm.beam"]),
        ("beam", ["-m", "snowglm", "train", "job.toml", "--set", "run.runner=beam"]),
        ("report", ["-m", "snowglm", "report", "saved", "-o", "report.html"]),
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(python, tmp_path, extra, arguments):
    job = write_config(tmp_path / "job.toml", data=FLIGHTS, learner=GD, run={"output": "run"})
    snowglm.train(job, settings={"run.output": "saved"})
    message = python(*arguments, status=1).stderr
    assert message.endswith(f'pip install ".[{extra}]"\n')
    assert "-c" in arguments or "Traceback" not in message
