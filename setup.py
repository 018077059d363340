"""Builds csrc/ with CMake, and maps the top-level folders into the package paddle_collective."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
FOLDERS = {
    "paddle_collective.transpiler": "transpiler",
    "paddle_collective.ops": "ops",
    "paddle_collective.tools": "tools",
}
# The shim and the CUDA code are compiled on first use, so sources and headers are installed too.
SHIM_SOURCES = "paddle_collective.ops.csrc"


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import nanobind

        # A folder for each choice, because CMake keeps the compiler that it first found there.
        choice = repr((os.environ.get("CXX"), os.environ.get("CXXFLAGS"), shutil.which("c++")))
        build = Path(self.build_temp, hashlib.sha256(choice.encode()).hexdigest()[:8]).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).parent.resolve()
        configure = [
            *("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dnanobind_DIR={nanobind.cmake_dir()}",
        ]
        if subprocess.run(configure, check=False).returncode != 0:
            sys.exit(
                "paddle-collective needs a C++17 compiler, such as g++ 9 or later, and the "
                "headers of Python and OpenSSL: `apt install g++ python3-dev libssl-dev` or "
                "`dnf install gcc-c++ python3-devel openssl-devel`. CXX chooses the compiler."
            )
        subprocess.run(["cmake", "--build", build], check=True)
        subprocess.run(["cmake", "--install", build, "--prefix", target], check=True)


setup(
    packages=[
        *FOLDERS,
        *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder)),
        SHIM_SOURCES,
    ],
    package_dir={**FOLDERS, SHIM_SOURCES: "csrc"},
    include_package_data=False,
    package_data={
        "": ["py.typed"],
        SHIM_SOURCES: ["**/*.h", "paddle/**/*.cc", "fabric/*.cc", "cuda/**/*.cu", "cuda/*.options"],
    },
    ext_modules=[Extension("paddle_collective.ops._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
