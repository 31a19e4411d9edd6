"""Makes a virtual environment with accel installed for development. It needs only Python.

python -m ci.environment FOLDER makes the Makefile's: on this Python's own torch, if it has one.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_DEVELOPMENT = {
    "inherit_torch": True,
    "otherwise": "torch==2.13.0",
    "extras": "test,lint,fronts",
    "install": [["--no-deps", "xformers==0.0.35"]] * (sys.platform == "linux"),
}


class Unavailable(Exception):
    """This machine lacks something that the environment needs."""


def _output(python: str | Path, code: str) -> str | None:
    try:
        done = subprocess.run([python, "-c", code], capture_output=True, text=True)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def _interpreter(version: str | None) -> str:
    if version in (None, "{}.{}".format(*sys.version_info)):
        return sys.executable
    found = _output(f"python{version}", "import sys; print(sys.executable)")
    if found is None:
        raise Unavailable(f"python{version} is not on PATH")
    return found


def prepare(folder: Path, recipe: Mapping[str, Any]) -> Path:
    """Returns its Python. The installs are repeated when the recipe or accel's needs change."""
    python, stamp = folder / "bin" / "python", folder / "recipe"
    wanted = json.dumps([recipe, str(ROOT), (ROOT / "pyproject.toml").read_text()])
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    if folder.exists() and not (folder / "made-for-accel").exists():
        raise Unavailable(f"{folder} exists and is someone else's; move it, or name another folder")

    def pip(*arguments: str) -> None:
        subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True, cwd=ROOT)

    torch = importlib.util.find_spec("torch") if recipe.get("inherit_torch") else None
    if recipe.get("inherit_torch") and torch is None and "otherwise" not in recipe:
        raise Unavailable("this Python has no torch")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "made-for-accel").touch()
    subprocess.run([_interpreter(recipe.get("python")), "-m", "venv", folder], check=True)

    if torch is not None and torch.origin is not None:
        # A vendor's build is used where it is, and never replaced.
        packages = _output(python, "import site; print(site.getsitepackages()[0])")
        Path(str(packages), "vendor.pth").write_text(
            f"{Path(torch.origin).parent.parent}{os.linesep}"
        )
    elif "otherwise" in recipe:
        pip("install", recipe["otherwise"])
    steps = recipe.get("install", [])
    for step in steps[:1]:
        pip("install", *step)
    pip("install", "--editable", f".[{recipe.get('extras', 'test')}]")
    for step in steps[1:]:  # Last, since these may overrule what torch asks for.
        pip("install", *step)
    if "remove" in recipe:
        pip("uninstall", "--yes", *recipe["remove"])
    if (
        "otherwise" in recipe
        and sys.platform == "linux"
        and _output(python, "import triton") is None
    ):
        pip("install", "triton==3.9.*")
    stamp.write_text(wanted)
    return python


if __name__ == "__main__":
    try:
        prepare(Path(sys.argv[1]), _DEVELOPMENT)
    except Unavailable as reason:
        sys.exit(str(reason))
