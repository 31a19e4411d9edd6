"""Lists the files that the package installs."""

from tests.support.harness import ROOT


def package_files():
    folders = {"accel": "accel", "kernels": "accel/kernels", "op_builder": "accel/op_builder"}
    return {
        f"{package}/{path.relative_to(ROOT / folder)}": path
        for folder, package in folders.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
