"""tools/gpu_host.py, without a GPU."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from te_praxis.kernels import loader
from te_praxis.tuning.doctor import examples
from tools.gpu_kit import plan, schedule, survey

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}


def task(name, code):
    start = f"import os, time; from tools.gpu_kit.protocol import *; name = {name!r}; "
    return schedule.Task("work", name, [sys.executable, "-c", start + code], ENVIRONMENT)


def run(tmp_path, tasks, seconds=120):
    results = schedule.Results(tmp_path / "results.json")
    schedule.run(tasks, results, jobs=2, deadline=time.monotonic() + seconds)
    return json.loads(results.path.read_text())


def test_a_worker_that_crashes_keeps_its_results_and_stops_no_other(tmp_path):
    tasks = [
        task("crashes", "report({'name': 'before'}); print('the cause', flush=True); os.abort()"),
        schedule.Task("work", "absent", [str(tmp_path / "absent")], {}),
        task("sound", "wait_for_turn(); report({'name': name})"),
    ]
    found = {result["name"]: result for result in run(tmp_path, tasks)["work"]}
    assert {name: result.get("ok", True) for name, result in found.items()} == {
        "before": True,
        "crashes": False,
        "absent": False,
        "sound": True,
    }
    assert "the cause" in found["crashes"]["error"]


def test_workers_are_timed_one_at_a_time_once_all_other_work_is_done(tmp_path):
    timed = (
        "start = time.time(); time.sleep(0.2); report({'name': name, 'span': [start, time.time()]})"
    )
    tasks = [*(task(name, f"wait_for_turn(); {timed}") for name in "abc"), task("check", timed)]
    found = run(tmp_path, tasks)["work"]
    assert [result["name"] for result in found] == ["check", "a", "b", "c"]
    moments = [moment for result in found for moment in result["span"]]
    assert moments == sorted(moments)


def test_a_worker_that_hangs_is_ended_and_the_others_are_still_timed(tmp_path):
    tasks = [
        task("hangs", "time.sleep(600)"),
        task("sound", "wait_for_turn(); report({'name': name})"),
    ]
    found = run(tmp_path, tasks, seconds=5)
    assert [result["name"] for result in found["work"]] == ["sound", "hangs"]
    assert "The time ran out" in found["work"][1]["error"]
    assert "hangs" in found["notes"][0]["tasks"]


def test_a_worker_that_hangs_in_its_turn_is_ended_with_its_children(tmp_path):
    tasks = [
        task("hangs", "wait_for_turn(); os.fork(); time.sleep(600)"),
        task("sound", "wait_for_turn(); report({'name': name})"),
    ]
    found = run(tmp_path, tasks, seconds=20)["work"]
    assert [(result["name"], "error" in result) for result in found] == [
        ("hangs", True),
        ("sound", False),
    ]


def test_the_survey_finds_a_check_for_every_example():
    only_on_the_reference = {"highest"}
    assert {case for case, _ in survey._checks(set())} == set(examples()) - only_on_the_reference


def test_the_sanitizer_looks_for_overruns_and_races_outside_xlas_pool():
    host = {"checks": [["rope", "cuda"], ["rope", "auto"]]}
    tasks = list(plan._tasks({"sanitize"}, host, argparse.Namespace(tiny=False), {}))
    assert [task.command[1] for task in tasks] == ["--tool=memcheck", "--tool=racecheck"]
    assert {task.environment["XLA_PYTHON_CLIENT_ALLOCATOR"] for task in tasks} == {"platform"}


def gpu_host(folder, *arguments):
    command = [sys.executable, folder / "tools/gpu_host.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


@pytest.mark.slow
def test_with_no_gpu_it_says_so(tmp_path):
    done = gpu_host(ROOT, "check", f"--json={tmp_path}/results.json")
    assert done.returncode == 1 and "JAX sees no GPU" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_rehearsal_of_the_whole_command(tmp_path):
    """With TORCH_PYTHON set, PyTorch's steps run too; without it they alone must fail."""
    for name in ("native", "te_praxis", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    torch = os.environ.get("TORCH_PYTHON")
    gpu_host(tmp_path, "--tiny", "--seconds=3000", f"--torch_python={torch or 'false'}")
    found = json.loads((tmp_path / "build/gpu_host/results.json").read_text())
    failed = [r["name"] for results in found.values() for r in results if not r.get("ok", True)]
    assert sorted(failed) == ([] if torch else ["gpt, pytorch", "llama, pytorch"])
    checked = {kernel for check in found["check"] for kernel, _ in check["calls"]}
    assert checked == set(loader.extension().kernel_names())  # a CPU has only the others' reference
    steps = {step["name"]: step for step in found["steps"]}
    assert steps["llama, ours"]["losses"] == pytest.approx(
        steps["llama, stock"]["losses"], rel=1e-2
    )
    assert "norm_cast" in steps["gpt, fp8"]["backends"] and not steps["gpt, stock"]["backends"]
    tuned = {row["name"] for row in found["tune"]}
    assert {"llama, ours, attention", "gpt, fp8, cross-entropy"} <= tuned
    assert steps["llama, ours"]["is_tuned"] and "ffn1_gate" in steps["llama, ours"]["remat"]
    others_ended = max(row["at_second"] for row in (*found["tune"], *found["ops"]))
    assert all(step["at_second"] >= others_ended for step in found["steps"])
    assert all({"ours", "xla"} <= row["results"].keys() for row in found["ops"])
