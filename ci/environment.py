"""Makes a virtual environment with accel installed for development. It needs only Python.

`python -m ci.environment FOLDER` makes the Makefile's environment, reusing any installed torch.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_TORCH = {"inherit_torch": True, "otherwise": "torch==2.13.0"}
_DEMO = _TORCH | {"extras": "", "install": [["numpy"]]}  # Without NumPy, torch warns on import.
_DEVELOPMENT = _TORCH | {
    "extras": "test,lint,fronts",
    "install": [["--no-deps", "xformers==0.0.35"]] * (sys.platform == "linux"),
    "triton": "triton==3.9.*" if sys.platform == "linux" else None,  # If torch brings none.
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


def _stamp(recipe: Mapping[str, Any]) -> str:
    return json.dumps([recipe, str(ROOT), (ROOT / "pyproject.toml").read_text()])


def is_ready(folder: Path, recipe: Mapping[str, Any]) -> bool:
    return (folder / "recipe").exists() and (folder / "recipe").read_text() == _stamp(recipe)


def prepare(folder: Path, recipe: Mapping[str, Any]) -> Path:
    """Returns the environment's Python. Reinstalls when the recipe or pyproject.toml changes."""
    python = folder / "bin" / "python"
    if is_ready(folder, recipe):
        return python
    if folder.exists() and not (folder / "made-for-accel").exists():
        raise Unavailable(f"{folder} exists and is someone else's; move it, or name another folder")

    def pip(*arguments: str) -> None:
        print(f"{folder.name}: pip {' '.join(arguments)}", flush=True)
        subprocess.run([python, "-m", "pip", *arguments], check=True, cwd=ROOT)

    torch = importlib.util.find_spec("torch") if recipe.get("inherit_torch") else None
    if recipe.get("inherit_torch") and torch is None and "otherwise" not in recipe:
        raise Unavailable("this Python has no torch")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "made-for-accel").touch()
    subprocess.run([_interpreter(recipe.get("python")), "-m", "venv", folder], check=True)

    if torch is not None and torch.origin is not None:
        # Link to the vendor's torch build in place, so that pip never replaces it.
        packages = _output(python, "import site; print(site.getsitepackages()[0])")
        Path(str(packages), "vendor.pth").write_text(
            f"{Path(torch.origin).parent.parent}{os.linesep}"
        )
    elif "otherwise" in recipe:
        pip("install", recipe["otherwise"])
    steps, extras = recipe.get("install", []), recipe.get("extras", "test")
    for step in steps[:1]:
        pip("install", *step)
    pip("install", "--editable", f".[{extras}]" if extras else ".")
    for step in steps[1:]:  # Later steps follow accel's install, as they may override torch's pins.
        pip("install", *step)
    if name := recipe.get("requirements_of"):  # Those that start with `but_not` need a GPU's torch.
        code = f"import importlib.metadata as m; print(*m.requires({name!r}), sep='\\n')"
        listed, left_out = str(_output(python, code)).splitlines(), tuple(recipe["but_not"])
        pip("install", *(x for x in listed if not x.lower().startswith(left_out)))
    if "remove" in recipe:
        pip("uninstall", "--yes", *recipe["remove"])
    if recipe.get("triton") and _output(python, "import triton") is None:
        pip("install", recipe["triton"])
    (folder / "recipe").write_text(_stamp(recipe))
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--demo", action="store_true", help="install only what accel requires")
    arguments = parser.parse_args()
    is_demo = arguments.demo and not is_ready(arguments.folder, _DEVELOPMENT)
    try:
        prepare(arguments.folder, _DEMO if is_demo else _DEVELOPMENT)
    except Unavailable as reason:
        sys.exit(str(reason))


if __name__ == "__main__":
    main()
