"""Installs the newest vLLM in a folder, beside the project's own torch."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from offline import LOCAL_CPU

FOR_GPUS = re.compile(
    r"torch|nvidia|nvtx|pynv|flashinfer|tilelang|quack|tokenspeed|humming|fastsafe|instanttensor", re.I
)


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--quiet", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def install(folder):
    """pip would bring another torch into a folder, so it is first asked what this Python lacks."""
    pip("--no-deps", "--no-compile", "--target", folder, "vllm")
    (vllm,) = importlib.metadata.distributions(name="vllm", path=[str(folder)])
    wanted = [each for each in vllm.requires if "extra ==" not in each and not FOR_GPUS.match(each)]
    lacking = [each["metadata"] for each in json.loads(pip("--dry-run", "--report", "-", *wanted))["install"]]
    pip("--no-deps", "--no-compile", "--target", folder, *(f"{each['name']}=={each['version']}" for each in lacking))


def environment(packages, scratch):
    """`packages` is a PYTHONPATH that has vLLM."""
    (plugin := scratch / "plugins" / "vllm_host-1.dist-info").mkdir(parents=True, exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm_host\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\nhost = vllm_host:platform_class\n")
    return os.environ | dict(
        LOCAL_CPU,
        PYTHONPATH=os.pathsep.join(map(str, [plugin.parent, Path(__file__).parents[1], packages])),
        TRITON_INTERPRET="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_CACHE_ROOT=str(scratch),
        VLLM_CONFIG_ROOT=str(scratch),
    )
