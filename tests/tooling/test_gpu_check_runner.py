"""What `make gpu-check` keeps and says when cases fail, crash or hang. Small scripts stand in for the real cases."""

import json
import os
import sys
import tarfile
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import __main__ as command_line
from benchmarks.gpu_check import stages
from benchmarks.gpu_check.records import Records
from benchmarks.gpu_check.runner import NO_CUDA_GRAPHS, Result, Runner
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.summary import summary, three_digits

ROOT = Path(__file__).parents[2]

CASES = """
import os, time

poisoned = False

def good(details):
    assert not poisoned
    details.update(figure=0.0812345, flags=os.environ["XLA_FLAGS"])

def wrong(details):
    details["figure"] = float("nan")
    raise AssertionError("dx differs")

def error(details):
    global poisoned
    poisoned = True
    raise RuntimeError("illegal address")

def crash(details):
    os._exit(9)

def hang(details):
    time.sleep(600)

def cases(settings, *names):
    return {f"{number} {name}": globals()[name] for number, name in enumerate(names)}
"""
TESTS = """
import os, time, pytest

def test_good(): pass
def test_wrong(): assert 1 == 2, "dx differs"
def test_skipped(): pytest.skip()
def test_crash(): os._exit(9)
def test_hang(): time.sleep(600)
"""
ON_A_GPU = "CUDA kernels: loaded\n  cpu:0 (cpu): ok\n  cuda:0 (NVIDIA H200): ok"


@pytest.fixture
def runner(tmp_path, monkeypatch):
    (tmp_path / "fake_cases.py").write_text(CASES)
    (tmp_path / "test_fake.py").write_text(TESTS)
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    return Runner(tmp_path / "run", Settings(workers=0), xla_flags="")


def outcomes(result):
    return {record["name"].split("::")[-1]: record["outcome"] for record in result.records}


def run_until_it_hangs(runner, stage, hanging, monkeypatch):
    """The clock jumps past the deadline once that case has started, so no test depends on the machine's speed."""
    records, clock = Records(runner.folder / "stage"), time.monotonic

    def monotonic():
        started = any(hanging in record["name"] for record in records.read())
        return clock() + started * runner.settings.time_limit

    monkeypatch.setattr("benchmarks.gpu_check.runner.time", type("Clock", (), {"monotonic": monotonic}))
    return runner.stage("stage", stage)


def test_a_mismatch_an_error_and_a_crash_each_lose_one_case(runner):
    result = runner.stage("stage", stages.Work("fake_cases", "wrong good error good crash good"))
    assert list(outcomes(result).values()) == ["failed", "passed", "failed", "passed", "unfinished", "passed"]
    wrong, good, error, *_ = json.loads((runner.folder / "stage.json").read_text())
    assert (wrong["message"], wrong["figure"], good["figure"]) == ("AssertionError: dx differs", "nan", 0.0812)
    assert error["message"] == "RuntimeError: illegal address"
    assert "- `4 crash`: did not finish" in summary("", "", [result])


def test_workers_share_the_cases(runner):
    runner.settings = Settings(workers=3)
    result = runner.stage("stage", stages.Work("fake_cases", "good " * 8))
    assert (result.problem, len(result.with_outcome("passed"))) == ("", 8)
    assert (runner.folder / "stage.log").read_text().count("started") == 8


@pytest.mark.parametrize(
    ("stage", "problem"),
    [
        (stages.Work("fake_cases", "good crash"), "a process ended with status 9"),
        (stages.Work("fake_cases"), "nothing ran"),
        (stages.Tests("test_fake.py::test_skipped"), "nothing ran"),
    ],
    ids=["crash", "no_cases", "all_skipped"],
)
def test_a_stage_can_fail_with_no_failed_case(runner, stage, problem):
    assert runner.stage("stage", stage).problem == problem


def test_a_stage_that_cannot_start_says_why(runner):
    result = runner.stage("stage", stages.Work("no_such_module"))
    assert result.problem == "a process ended with status 1"
    assert "No module named 'no_such_module'" in summary("", "", [result])


@pytest.mark.parametrize(("may_run_out", "problem"), [(False, "incomplete"), (True, "")])
def test_a_time_out_keeps_the_results(runner, monkeypatch, may_run_out, problem):
    stage = stages.Work("fake_cases", "good hang good", may_run_out=may_run_out)
    result = run_until_it_hangs(runner, stage, "hang", monkeypatch)
    assert (result.problem, result.remark) == (problem, "ran out of time")
    assert "1 passed, 1 unfinished, 1 not reached" in summary("", "", [result])
    assert "- `1 hang`: did not finish" in summary("", "", [result])


def test_a_stage_that_may_run_out_of_time_must_still_pass_a_case(runner, monkeypatch):
    stage = stages.Work("fake_cases", "hang good", may_run_out=True)
    assert run_until_it_hangs(runner, stage, "hang", monkeypatch).problem == "nothing ran"


def test_tests_that_run_out_of_time_still_report_their_failures(runner, monkeypatch):
    runner.settings = Settings(workers=1)
    result = run_until_it_hangs(runner, stages.Tests("test_fake.py", may_run_out=True), "test_hang", monkeypatch)
    expected = {"good": "passed", "wrong": "failed", "skipped": "skipped", "crash": "failed", "hang": "unfinished"}
    assert outcomes(result) == {f"test_{name}": outcome for name, outcome in expected.items()}
    assert (result.problem, result.planned) == ("failed", 5)
    assert "- `test_fake.py::test_wrong`: AssertionError: dx differs" in summary("", "", [result])


def check(runner, monkeypatch, self_check):
    monkeypatch.setattr(command_line, "STAGES", {"fake": stages.Work("fake_cases", "good", autotune=True)})
    monkeypatch.setattr(command_line, "CHOICES", {"fake": ["fake"]})
    runner.self_check_command = (sys.executable, "-c", self_check)
    status = command_line.check("fake", runner, Path.cwd())
    return status, Path("gpu-check-fake.md").read_text()


def test_all_output_ends_in_one_archive(runner, monkeypatch):
    status, text = check(runner, monkeypatch, f"print({ON_A_GPU!r})")
    assert (status, text.splitlines()[0]) == (0, "# gpu-check fake: passed")
    assert ON_A_GPU in text
    with tarfile.open("gpu-check-fake.tar.gz") as archive:
        assert {"run/fake.json", "run/fake.log", "run/self-check.log"} < set(archive.getnames())
        assert archive.extractfile("run/summary.md").read().decode() == text


@pytest.mark.parametrize(
    ("printed", "problem"),
    [
        ("CUDA kernels: loaded\n  cpu:0 (cpu): ok", "JAX sees no GPU"),
        (ON_A_GPU.replace("loaded", "not loaded: jaxlib is old"), "the CUDA kernels did not load"),
    ],
)
def test_nothing_passes_without_the_cuda_kernels(runner, monkeypatch, printed, problem):
    status, text = check(runner, monkeypatch, f"print({printed!r})")
    assert status == 1
    assert problem in text
    assert not (runner.folder / "fake.log").exists()


def test_the_stages_go_on_without_cuda_graphs_if_that_helps(runner, monkeypatch):
    status, text = check(runner, monkeypatch, f"import os; assert {NO_CUDA_GRAPHS!r} in os.environ['XLA_FLAGS']")
    assert status == 1
    assert "passed only with" in text
    assert json.loads((runner.folder / "fake.json").read_text())[0]["flags"].split() == [NO_CUDA_GRAPHS]


def test_an_interrupted_check_fails_and_still_has_a_summary(runner, monkeypatch):
    runner.interrupted.set()
    status, text = check(runner, monkeypatch, "import time; time.sleep(600)")
    assert status == 1
    assert "| fake | **not started** |" in text


def test_figures_have_three_digits():
    values = [0.08, 0.1104, 1.5, 13.66, 99.96, 1234.5]
    assert list(map(three_digits, values)) == ["0.0800", "0.110", "1.50", "13.7", "100", "1230"]


def test_the_table_has_the_peers_that_ran_and_their_mean_ratios():
    def record(name, ours, theirs):
        times = {"jax_deform": {"forward_ms": ours, "both_ms": 1.0}, "lax.conv": {"forward_ms": theirs, "both_ms": 0.5}}
        return {"name": name, "outcome": "passed", "times": times, "notes": ["torchvision is left out"]}

    records = [record("bfloat16 a", 0.11, 0.22), record("bfloat16 b", 0.5, 4.0), record("float32 a", 1.0, 3.0)]
    text = summary("", "", [Result("times", records=records)])
    assert "|  | jax_deform | lax.conv |\n" in text
    assert "| bfloat16 a | 0.110 / 1.00 | 0.220 / 0.500 |\n" in text
    assert "| bfloat16: geometric mean over ours | 1.00 / 1.00 | 4.00 / 0.500 |\n" in text
    assert text.count("torchvision") == 1


@pytest.mark.parametrize(("variable", "value"), [("WORKERS", "many"), ("TIME_LIMIT", "-1"), ("DTYPE", "int8")])
def test_a_bad_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=f"{variable} must be .*{value}"):
        Settings.from_environment()


def test_the_stages_name_tests_that_exist():
    named = [f"{stage.paths} {stage.ignored}" for stage in stages.STAGES.values() if isinstance(stage, stages.Tests)]
    paths = [*stages.WITHOUT_THE_CARD, *" ".join(named).split()]
    assert [path for path in paths if not (ROOT / path).exists()] == []
