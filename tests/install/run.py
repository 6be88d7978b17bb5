"""Installs the wheel, with no extras, in a new environment, and runs `as_a_user.py` there, outside the checkout.

With --oldest, each dependency is held at the lower bound that pyproject.toml states. It needs only Python itself.
"""

import argparse
import os
import re
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def lower_bounds():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    matches = [re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement) for requirement in requirements]
    return [f"{match[1]}=={match[2]}" for match in matches]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oldest", action="store_true")
    pins = lower_bounds() if parser.parse_args().oldest else (ROOT / "constraints.txt").read_text().split()
    with tempfile.TemporaryDirectory(prefix="omni-install-") as name:
        folder = Path(name)
        venv.create(folder / "env", with_pip=True)
        programs = folder / "env/bin"
        (folder / "pins.txt").write_text("\n".join(pins))
        pip = [programs / "pip", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        [wheel] = folder.glob("*.whl")
        subprocess.run([*pip, "install", "--no-compile", "--constraint", folder / "pins.txt", wheel], check=True)

        inherited = [name for name in os.environ if not name.startswith(("OMNI_", "PYTHON"))]
        environment = {name: os.environ[name] for name in inherited}
        environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
        environment["XDG_DATA_HOME"] = str(folder / "data")
        (folder / "work").mkdir()
        check = [programs / "python", "-P", Path(__file__).with_name("as_a_user.py").resolve(), ROOT / "README.md"]
        return subprocess.run(check, cwd=folder / "work", env=environment).returncode


if __name__ == "__main__":
    raise SystemExit(main())
