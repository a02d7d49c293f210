"""Counts the package's modules and lines, and the files whose functions a small study calls before results.csv.

python experiments/count_code.py
"""

import sys
import tempfile
from pathlib import Path
from types import FrameType

import calib_lightning
from calib_lightning.__main__ import main

PACKAGE = Path(calib_lightning.__file__).parent
STUDY = ["trainer.max_epochs=4", "method.members=2", "corruption=none", "attack=none"]

if __name__ == "__main__":
    modules = [path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    called: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.csv")

        def note(frame: FrameType, event: str, _: object) -> None:
            file, is_function = frame.f_code.co_filename, frame.f_locals is not frame.f_globals
            is_new = event == "call" and file not in called and file.startswith(str(PACKAGE))
            if is_new and is_function and "__qualname__" not in frame.f_code.co_names and not results.exists():
                called.add(file)

        sys.argv = ["calib", *STUDY, "report.figures=false", f"out={folder}"]
        sys.setprofile(note)
        try:
            main()
        finally:
            sys.setprofile(None)
    lines = sum(path.read_text(encoding="utf-8").count("\n") for path in modules)
    print(f"{len(modules)} modules, {lines:,} lines; {len(called)} files are called before results.csv")
