"""Lays out the three packages and, where nvcc is present, builds the CUDA extension with CMake."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        built = Path(self.build_temp).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": NVCC,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        try:
            subprocess.run(["cmake", "--fresh", "-S", ".", "-B", built, *defines], check=True)
            subprocess.run(["cmake", "--build", built, "--parallel"], check=True)
        except subprocess.CalledProcessError as error:
            raise SystemExit(
                f"{NVCC} could not build hoifast's CUDA extension (its output is above). "
                "Point CUDACXX at CUDA 12 or later, or set CUDACXX=none to install without the extension."
            ) from error


setup(
    packages=[
        *find_packages(include=["hoifast", "hoifast.*"]),
        *find_packages("engines"),
        *find_packages("kernels"),
    ],
    package_dir={
        "hoifast": "hoifast",
        "hoifast_engines": "engines/hoifast_engines",
        "hoifast_kernels": "kernels/hoifast_kernels",
    },
    package_data={"": ["py.typed", "**/*.css", "**/*.html", "**/*.js", "*.txt"], "hoifast": ["mini/**/*"]},
    ext_modules=[Extension("hoifast_kernels._cuda", sources=[])] if NVCC else [],
    cmdclass={"build_ext": CMakeBuild},
)
