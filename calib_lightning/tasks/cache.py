"""`task=cache`: what the cache folder holds. With `clear=true`, all that can be made again is removed."""

import shutil

from calib_lightning.base import DERIVED_CACHE_FOLDERS, Settings, cache_bound, cache_folder, stat_files_in
from calib_lightning.studies import Command


class _Request(Settings):
    clear: bool


def run_cache(command: Command) -> None:
    """Print the size of each part of the cache, after clearing it if that is asked for."""
    request = command.own_settings(_Request)
    folder = cache_folder()
    if request.clear:
        for name in DERIVED_CACHE_FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
    print(folder)
    for subfolder in sorted(folder.glob("*/")):
        if size := sum(stat.st_size for stat in stat_files_in(subfolder).values()):
            print(
                f"{size / 1e6:12,.1f} MB  {subfolder.name}: {DERIVED_CACHE_FOLDERS.get(subfolder.name, 'a download')}"
            )
    print(
        f"All but the downloads are kept within {cache_bound() / 1e9:g} GB. To remove them: calib task=cache clear=true"
    )
