"""The benchmark's logic and its coverage. No test here depends on how long a call takes."""

import functools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchops
from benchmarks import __main__ as command_line
from benchmarks import accelerator, harness, race, report, single_op, suite, sweep, sweep_cases
from benchmarks.measure import Setting
from benchmarks.problem import Problem
from benchmarks.workloads import BY_NAME, SECTIONS, WORKLOADS
from tests.helpers import ROOT
from tests.table import CASES
from torchops._core import kernels

BRIEFLY = harness.Effort(rounds=3, burst=0, warm_up=0)


@pytest.fixture
def in_this_process(monkeypatch):
    """Let the benchmark's workers be threads, which start at once and see what a test patches."""
    monkeypatch.setattr(harness, "worker", lambda allocator="keep": ThreadPoolExecutor(1))


def test_the_sweep_has_a_case_for_every_table_and_every_cpu_kernel():
    cases = list(sweep_cases.typical_calls(most_elements=2**16))
    to_force = sweep.survey(cases)
    reached = {name for names in to_force.values() for name in names}
    for case in cases:
        reached |= sweep.kernels_run_by(sweep.bind_case(case)[1])
    assert {table for table, _ in reached} == {table.name for table in kernels.TABLES}
    assert not set(sweep.cpu_kernels()) - reached


def test_the_sweep_races_a_kernel_against_what_runs_without_it():
    (case,) = [
        case
        for case in sweep_cases.typical_calls(most_elements=2**14)
        if (case.op, case.backward) == ("softmax", False)
    ]
    call = sweep.bind_case(case)[1]
    chosen = sweep.kernels_run_by(call) & set(sweep.cpu_kernels())
    assert chosen
    for name in chosen:
        assert name not in sweep.kernels_run_by(call, functools.partial(sweep.without, name))
        assert name in sweep.kernels_run_by(call)
    assert set(sweep.time_case(case, BRIEFLY)["kernels"]) == set(map("/".join, chosen))


def test_the_sweep_lists_the_kernels_that_never_win_enough():
    label = "/".join(sweep.cpu_kernels()[0])

    def cell(case, backward, win):
        figures = {"win": win, "saved_mib": 0, "forced": False}
        return {"op": "op", "case": case, "backward": backward, "kernels": {label: figures}}

    text = sweep.kernel_report([cell("a", False, 2.0), cell("b", False, 0.5), cell("c", True, 1.1)])
    assert "best 2.00x: op a" in text and "worst 0.50x: op b" in text
    assert f"Best win under 1.3x: 1\n  {label}, with backward: 1.10x" in text


def test_every_gather_pool_and_slice_can_be_timed_alone():
    families = ("global_", "batch_", "copy_")
    names = {name for name in torchops.ops.__all__ if name.startswith(families)}
    names -= {case.op for case in CASES if case.returns_bools}  # They have no backward to time.
    assert {*names, "gathering", "gathering_where", "stack_padded"} <= set(single_op.OPS)


@pytest.mark.parametrize("op", single_op.OPS)
def test_a_single_op_agrees_with_its_idiom(op):
    for shape, dtype in [((6, 70, 40), torch.bfloat16), ((1, 2, 1), torch.float32)]:
        torch.manual_seed(0)
        problem = single_op.build(op, shape, torch.empty(0, dtype=dtype))
        problem.require_gradients(not problem.in_place)
        single_op.check(problem, None if problem.in_place else harness.random_slope(problem))


def test_a_single_op_prints_its_idiom_and_both_passes(in_this_process, capsys):
    command_line.main(["--op", "global_max_pool", "--shape", "6,70,40", "--dtype", "bfloat16"])
    printed = capsys.readouterr().out
    assert "Idiom: x.masked_fill(~mask[..., None], -torch.inf).amax(1)" in printed
    assert "| forward " in printed and "| with backward " in printed and "Our MiB" in printed


def test_an_idiom_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setitem(single_op.OPS, "global_max_pool", single_op.Op("x, mask", "x.amax(1)"))
    with pytest.raises(RuntimeError, match="disagrees"):
        single_op.compare("global_max_pool", (6, 70, 40), "float32", "cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[
            (["--op", "batch_slice", *shape], "(batch, length, channels)")
            for shape in ([], ["--shape", "6,70"], ["--shape", "6,0,4"], ["--shape", "6,-7,a"])
        ],
        (["--op", "global_mx_pool", "--shape", "6,70,40"], "Did you mean global_max_pool?"),
        (["--op", "global_mean_pool"], "Did you mean global_avg_pool?"),
        (["--op", "masked_softmax"], "own shape. To time it at fixed shapes, pass --only 'masked"),
        (["--op", "gathering"], "Got no --shape.\n"),
        (["--op", "gathering", "--shape", "6,70"], "pass B,T,1.\n"),
        (["--op", "gathering", "--shape", "6,0,4"], "length of at least 2, and no size of 0.\n"),
        (["--op", "gathering", "--shape", "1000000,1000000,1000"], "does not fit in memory"),
        (["--op", "gathering", "--shape", f"{2**30},{2**30},{2**30}"], "does not fit in memory"),
        (["--shape", "6,70,40"], "need --op"),
        (["--only", "no such workload"], "matches none"),
    ],
)
def test_bad_arguments_get_a_message_that_says_what_fits(
    arguments, message, in_this_process, capsys
):
    with pytest.raises(SystemExit, match="2"):
        command_line.main(arguments)
    assert message in capsys.readouterr().err


def test_each_workload_has_a_name_of_its_own_and_names_a_real_op():
    assert len(BY_NAME) == len(WORKLOADS)
    for workload in WORKLOADS:
        assert callable(functools.reduce(getattr, workload.op.split("."), torchops))


def test_a_gpu_times_eager_gathers_pools_and_slices_first_and_compiles_last():
    settings = suite.list_settings(WORKLOADS, "cuda")
    is_graph = [setting.mode != "eager" for setting in settings]
    assert is_graph == sorted(is_graph)
    assert list(SECTIONS)[:3] == ["Gathers and scatters", "Pools", "Slices and stacks"]
    assert list(dict.fromkeys(setting.workload for setting in settings)) == list(BY_NAME)
    for name in ("fused head", "message passing", "embedding bags", "segment max, edges"):
        assert Setting(name, "bfloat16", backward=True) in settings


def test_timers_take_turns_and_a_contender_gets_its_median():
    turns, seconds = [], {"a": iter([1, 9, 2]), "b": iter([4, 4, 5])}

    def timer(name, untimed, count):
        turns.append(name)
        return next(seconds[name])

    figures = harness.interleave({name: functools.partial(timer, name) for name in "ab"}, BRIEFLY)
    assert turns == list("ababab")
    assert (figures["a"]["ms"], figures["b"]["ms"]) == (2000, 4000)


def test_a_tensor_that_is_saved_twice_counts_once():
    problem = Problem([torch.ones(2**18, requires_grad=True)], [], lambda x: (x * x).exp())
    assert harness.saved_mib(problem.ours, problem) == 2  # These are the input and the result.


def fake_row(setting, device="cpu"):
    figures = {"torchops": {"ms": 1, "mib": 1}, "idiom: where": {"ms": 3, "mib": 2}}
    return {**setting._asdict(), "contenders": figures}


def test_a_part_replaces_only_its_own_rows(in_this_process, monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "measure", fake_row)
    output = tmp_path / "results.json"
    for part in ("exported", "eager", "exported"):
        command_line.main(["--only", "max, served", "--parts", part, "--output", str(output)])
    rows = json.loads(output.read_text())["rows"]
    assert [row["mode"] for row in rows] == ["eager", "eager", "exported"]
    assert report.graph_table(rows).splitlines()[-1].split("|")[-2].strip() == "3.0x"


def test_the_results_say_which_rows_failed_and_which_did_not_run(
    in_this_process, monkeypatch, tmp_path
):
    monkeypatch.setattr(suite, "measure", lambda setting, device: 1 / 0)
    settings, output = [Setting("scatter"), Setting("windows", "bfloat16")], tmp_path / "out.json"
    assert not suite.run(settings, "cpu", output, seconds=-1)
    assert accelerator.read_rows(output) == (0, ["scatter"], ["windows (bfloat16)"])


PASSED = '<testcase classname="t" name="passes"/>'
NEEDS_CUDA = '<testcase classname="t" name="skips"><skipped message="needs CUDA"/></testcase>'
LATE = '<testcase classname="t" name="late"><skipped message="out of time"/></testcase>'
FAILED = '<testcase classname="t" name="fails"><failure message="1 != 2"/></testcase>'


@pytest.mark.parametrize(
    ("tests", "status", "expected"),
    [
        (PASSED + NEEDS_CUDA, 0, "Tests that did not run: none"),
        (PASSED + LATE, 2, "Tests that did not run: 1\n  t::late"),
        (LATE + FAILED, 1, "Tests that failed: 1\n  t::fails: 1 != 2"),
        (None, 1, "Tests that failed: 1\n  pytest did not end"),
    ],
    ids=["passed", "out of time", "failed", "hung"],
)
def test_the_gpu_run_ends_with_what_failed_and_what_did_not_run(
    tests, status, expected, monkeypatch, tmp_path, capsys
):
    def run(command, timeout, **options):
        if "pytest" not in command:
            harness.save(tmp_path / "benchmark.json", {}, [{}], failed=[], not_run=[])
        elif tests is None:
            raise subprocess.TimeoutExpired(command, timeout)
        else:
            (tmp_path / "tests.xml").write_text(f"<testsuite>{tests}</testsuite>")
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(SystemExit, match=f"^{status}$"):
        accelerator.main(["--device", "cpu", "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    assert expected in printed and printed.endswith((tmp_path / "summary.txt").read_text())
    assert printed.endswith("Benchmark rows that did not run: none\n")


def test_the_test_files_of_the_gpu_run_exist():
    assert all((ROOT / path).is_file() for path in accelerator.CUDA_TESTS)


def test_a_race_names_what_is_slower_and_what_the_old_version_cannot_run(monkeypatch, capsys):
    def prepare(workload, backward, scale):
        if workload == "new op":
            raise TypeError("no such keyword")
        return [1.0]

    milliseconds = iter([(1.0, 1.1), (1.0, 2.0), (1.0, 4.0)])
    monkeypatch.setattr(race, "prepare", prepare)
    monkeypatch.setattr(race, "time_both", lambda workers, effort: next(milliseconds))
    with ThreadPoolExecutor(1) as worker:
        calls = [("level", False), ("new op", False), ("slow", True)]
        assert not race.race({"old": worker, "new": worker}, calls, 0.8, quick=False)
    printed = capsys.readouterr().out
    assert "cannot run them: 1\n  new op: no such keyword" in printed
    assert printed.endswith("of the old speed: 1\n  slow + backward: 0.25x\n")
