"""Puts genscope-cli into the package where it can be built. Without it, the package still records.

GENSCOPE_CHECKER names a folder whose files to take in place of building, or is `none`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent.parent.parent
ONLY_THE_CHECKER = ["-DGENSCOPE_ENGINE=OFF", "-DGENSCOPE_GUI=OFF", "-DGENSCOPE_TESTS=OFF", "-DCMAKE_BUILD_TYPE=Release"]


def build_checker(target: Path) -> None:
    with tempfile.TemporaryDirectory() as build:
        jobs = str(len(os.sched_getaffinity(0)))
        options = ["--compile-no-warning-as-error", f"-DPython3_EXECUTABLE={sys.executable}", *ONLY_THE_CHECKER]
        subprocess.run(["cmake", "-S", ROOT, "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build, "--target", "genscope-cli", "--parallel", jobs], check=True)
        shutil.copytree(Path(build) / "bin", target)
        shutil.copytree(Path(build) / "lib" / "genscope", target, dirs_exist_ok=True)


class BuildWithChecker(build_py):
    def run(self) -> None:
        super().run()
        shutil.copy(Path(__file__).with_name("genscope_children.pth"), self.build_lib)
        target, given = Path(self.build_lib) / "genscope" / "bin", os.environ.get("GENSCOPE_CHECKER")
        shutil.rmtree(target, ignore_errors=True)
        if given not in (None, "none"):
            shutil.copytree(str(given), target)
        elif given is None and sys.platform == "linux":
            try:
                build_checker(target)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"genscope-cli cannot be built here, so this install only records: {error}", file=sys.stderr)


class WithProgram(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(cmdclass={"build_py": BuildWithChecker, "bdist_wheel": ForAnyPython}, distclass=WithProgram)
