"""`scripts/install`, which every other script starts with."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

INSTALL = Path(__file__).parents[2] / "scripts/install"


def test_an_environment_that_another_python_made_is_kept_and_given_pip(tmp_path):
    (tmp_path / "scripts").mkdir()
    install = shutil.copy(INSTALL, tmp_path / "scripts")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    other_python = tmp_path / "python3"
    other_python.write_text("#!/bin/sh\necho 'The other Python was run.' >&2\n")
    other_python.chmod(0o755)

    # With no index to ask, the script stops at the first package that it wants.
    path = f"{tmp_path}:{os.environ['PATH']}"
    stopped = subprocess.run(
        [install, "runtime"], env={"PATH": path, "PIP_NO_INDEX": "1"}, capture_output=True, text=True
    )

    assert "The other Python was run." not in stopped.stderr
    assert "No matching distribution found for uv" in stopped.stderr
