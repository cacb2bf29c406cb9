"""Builds the native extension with Bazel. Everything else is in pyproject.toml."""

import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HERE = Path(__file__).parent


class BazelBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        driver = runpy.run_path(str(HERE / "tools/bazel/driver.py"))
        if driver["cuda_root"]() is None:
            self.warn("No nvcc was found, or TE_PRAXIS_CUDA is 0: this build is CPU-only.")
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(driver["build"](["//:_native.so"]) / "_native.so", destination)


packages = [".".join(path.parent.parts) for path in Path("te_praxis").glob("**/__init__.py")]
setup(
    packages=[*packages, "te_praxis.experiments"],
    package_dir={"te_praxis": "te_praxis", "te_praxis.experiments": "experiments"},
    package_data={"te_praxis": ["py.typed", "*.pyi"]},
    include_package_data=False,
    ext_modules=[Extension("te_praxis._native", [])],
    cmdclass={"build_ext": BazelBuild},
)
