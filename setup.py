"""Bundle DGL into the wheel on the Python versions for which DGL publishes none.

Only DGL's optional Cython module depends on the Python version. Without it, DGL calls its
C++ library through ctypes, so the contents of its Python 3.12 wheel run on later versions.
"""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PROJECT_DIRECTORY = Path(__file__).parent
BUNDLE_SOURCES = PROJECT_DIRECTORY / "bundled"
# `coldstart_dgl.graph.dgl_import` adds this sibling of the package to `sys.path`.
BUNDLE_NAME = "coldstart_dgl.libs"
NEEDS_BUNDLE = sys.version_info >= (3, 13)


def install_dgl(target_directory: Path) -> None:
    """Unpack DGL's hash-pinned wheel and its licence into `target_directory`."""
    shutil.rmtree(target_directory, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "install", "--target", str(target_directory)]
    command += ["--no-deps", "--no-compile", "--only-binary=:all:", "--python-version=3.12"]
    command += ["--require-hashes", "--requirement", str(BUNDLE_SOURCES / "requirements.txt")]
    subprocess.run(command, check=True)
    shutil.copy(BUNDLE_SOURCES / "DGL-LICENSE.txt", target_directory)


class BuildWithDgl(build_py):
    def run(self) -> None:
        super().run()
        if NEEDS_BUNDLE:
            package_root = PROJECT_DIRECTORY if self.editable_mode else Path(self.build_lib)
            install_dgl(package_root / BUNDLE_NAME)


# A bundle is specific to its platform, and a wheel without one is specific to Python 3.12.
wheel_tags = {"plat_name": sysconfig.get_platform()} if NEEDS_BUNDLE else {"python_tag": "cp312"}
setup(cmdclass={"build_py": BuildWithDgl}, options={"bdist_wheel": wheel_tags})
