"""How the engine chooses and uses GPUs, and what it says when it cannot."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stand_in import ARCHITECTURES, BUILD, GB, Machine, generate, run

OURS = "genscope::kernels"
ON_CPU = "runs on the CPU, although this machine has a GPU"


def demo(machine, *options, **environment):
    return generate("", machine, *options, positions=20, steps=3, **environment)


def doctor(machine, engine=BUILD / "bin" / "genscope-engine", **environment):
    result = run([engine, "doctor", "--json"], machine, **environment)
    return result, json.loads(result.output)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [*zip(ARCHITECTURES, ["float16", "float32", "float16", "bfloat16"], strict=True)]
)
def test_two_gpus_are_each_waited_for_once(models, architecture, dtype):
    shards = ["--tp", "2"] if architecture in (80, 90) else []
    options = ["--devices", "cuda:0,cuda:1", "--dtype", dtype, *shards]
    # Only the built-in model is stored in float32, and a full-size one would have to be converted to float16.
    model = models["llama"][0] if dtype == "bfloat16" else ""
    result = generate(model, Machine(architecture, devices=2), *options, positions=20)
    assert (len(result.steps), result.misuses, result.contexts) == (4, [], [0, 1]), result.log
    assert "warning" not in result.log
    assert result.steps[0].attention == {"efficient"}
    assert result.steps[-1].launches_of(OURS) > 0
    assert result.steps[-1].waits == result.steps[-1].copies["to_host"] <= 2


def test_two_gpus_divide_the_weights(models):
    folder, weights = models["llama"]
    result = generate(folder, Machine(devices=2), "--devices", "cuda:0,cuda:1", steps=1)
    assert result.steps[0].attention == {"efficient"}
    assert all(0.4 * weights < peak < 0.6 * weights for peak in result.peak_bytes.values()), result.peak_bytes


def test_a_full_gpu_leaves_the_next_one():
    result = demo(Machine(devices=3, full=1))
    assert (len(result.steps), result.contexts) == (3, [1]), result.log
    assert "cuda:0 cannot be used: CUDA error: out of memory" in result.log
    assert result.steps[-1].launches_of(OURS) > 0
    refused = demo(Machine(devices=2, full=1), "--devices", "cuda:0")
    assert refused.status == 2
    assert "cuda:0: this GPU cannot be used: CUDA error: out of memory" in refused.log


def test_a_crowded_gpu_is_used_only_if_no_other_has_more_room(models):
    result = generate(models["nemotron"][0], Machine(devices=2, taken=78 * GB), positions=4, steps=1)
    assert result.peak_bytes[1] > models["nemotron"][1]
    assert "cuda:0 is skipped, because only 2" in result.log
    assert demo(Machine(taken=78 * GB)).steps[-1].operations > 0


@pytest.mark.parametrize(
    ("machine", "options", "why"),
    [
        (Machine(full=1), [], "no GPU can be used"),
        (Machine(driver=11080), [], "the NVIDIA driver is too old: it supports CUDA 11.8"),
        (Machine(), ["--tp", "2"], "2 shards need as many GPUs"),
    ],
)
def test_a_run_says_why_it_is_on_the_cpu(machine, options, why):
    result = demo(machine, *options)
    assert (result.status, result.steps[-1].operations) == (0, 0)
    assert f"{ON_CPU}: {why}" in result.log


def test_so_does_a_model_that_python_runs(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "one_that_the_engine_lacks"}')
    result = generate(tmp_path, Machine(driver=11080), "--python", sys.executable, positions=2)
    assert ON_CPU in result.log
    assert "needs a driver for CUDA" in result.log


def test_the_cpu_is_no_news_without_a_gpu_or_when_it_is_asked_for():
    for result in (demo(Machine(devices=0)), demo(Machine(), "--devices", "cpu:0")):
        assert (result.status, result.contexts) == (0, [])
        assert "warning" not in result.log


@pytest.mark.parametrize(
    ("machine", "environment", "why"),
    [
        (Machine(noise=True), {}, "differ"),
        (Machine(75), {}, "no kernel image is available"),
        (Machine(), {"GENSCOPE_KERNELS": "off"}, "GENSCOPE_KERNELS is off"),
    ],
)
def test_a_run_says_why_it_takes_the_slow_path(machine, environment, why):
    result = demo(machine, **environment)
    (warning,) = [line for line in result.log.splitlines() if "cuda:0 takes the slow path" in line]
    assert why in warning
    assert result.steps[-1].operations > 0 == result.steps[-1].launches_of(OURS)


def test_doctor_tries_attention_and_whole_steps_on_each_gpu_that_works():
    result, report = doctor(Machine(devices=2, full=1))
    host, full, gpu = report["devices"]
    assert host["agrees"]
    assert "out of memory" in full["problem"]
    assert result.rest.attention | set().union(*(step.attention for step in result.steps)) == {"efficient"}
    # The stand-in computes nothing, which only a comparison with the CPU can show.
    assert all(kernel["agrees"] for kernel in gpu["kernels"])
    assert [each["agrees"] for each in gpu["rehearsals"]] == [False] * 9
    assert (result.status, result.misuses) == (1, [])


def test_doctor_names_an_old_driver():
    _, report = doctor(Machine(driver=11080))
    assert report["driver_cuda_version"] == "11.8"
    assert "too old" in report["gpu_problem"]
    assert "Install driver 5" in report["gpu_problem"]


def test_the_check_of_full_size_models_fails_or_leaves_out_as_it_should():
    # Llama's weights do not fit, and Nemotron's do, but not its cache.
    result = run([sys.executable, Path(__file__).with_name("full_size_check.py")], Machine(memory=int(5.3 * GB)))
    assert result.status == 1
    assert result.output.startswith("--   llama: it does not fit this GPU\nFAIL nemotron: 0 tokens"), result.output
    assert "out of memory" in result.output


def test_an_installed_engine_finds_the_torch_that_fits(tmp_path):
    torch = Path(doctor(Machine(full=1))[1]["cuda_library"]).parents[1]
    # As on another machine: the CPU half is the engine's own, and the builder's folder is gone.
    own, engine = tmp_path / "lib", tmp_path / "bin" / "genscope-engine"
    own.mkdir()
    engine.parent.mkdir()
    listing = subprocess.check_output(["ldd", BUILD / "bin" / engine.name], text=True)
    for library in [Path(line.split()[2]) for line in listing.splitlines() if str(torch.parent) in line]:
        (own / library.name).symlink_to(library)
    built = os.fsencode(torch.parent)
    engine.write_bytes((BUILD / "bin" / engine.name).read_bytes().replace(built, b"/".ljust(len(built), b"x")))
    engine.chmod(0o755)
    (tmp_path / "share").symlink_to(BUILD / "share")

    other = tmp_path / "other" / "torch"
    shutil.copytree(torch, other, ignore=lambda _, names: set(names) - {"__init__.py"})
    (other / "lib").symlink_to(torch / "lib")
    (other / "version.py").write_text("__version__ = '2.10.0+cu128'\n")
    machine = Machine(full=1)
    alone = dict(LD_LIBRARY_PATH=str(own), PATH="", VIRTUAL_ENV="", CONDA_PREFIX="", GENSCOPE_PYTHON=sys.executable)
    found = doctor(machine, engine, **alone)[1]
    assert Path(found["cuda_library"]).samefile(torch / "lib" / "libtorch_cuda.so")
    assert len(found["devices"]) == 2
    problem = doctor(machine, engine, **alone, PYTHONPATH=str(other.parent))[1]["gpu_problem"]
    assert "GENSCOPE_PYTHON" in problem
    assert f"{other} is 2.10.0+cu128" in problem
