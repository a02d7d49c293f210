"""`task=export bundle=DIR out=DIR`: a copy of a run's bundle that stands alone."""

from omegaconf import DictConfig

from calib_lightning.base.settings import Settings, UserPath
from calib_lightning.bundles.export import export
from calib_lightning.runtime.console import log
from calib_lightning.tasks.overrides import own_settings


class _Request(Settings):
    bundle: UserPath
    out: UserPath


def run(config: DictConfig) -> None:
    request = own_settings(_Request, config)
    export(request.bundle, request.out)
    log.info("Bundle: %s", request.out)
