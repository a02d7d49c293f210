"""How a folder of our outputs is told from a folder of the user's images."""

from pathlib import Path

INDEX = ".calib_files.json"  # The files that we wrote into a folder, with their digests.


def holds_our_figures(folder: Path) -> bool:
    if folder.name != "figures":
        return False
    index = folder.parent / INDEX
    return (folder / ".drawn").is_file() or (index.is_file() and b'"figures/' in index.read_bytes())
