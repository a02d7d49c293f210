from .dashboard import build_workspace as build_workspace
from .settings import LoggerSettings as LoggerSettings
from .settings import WandbLoggerSettings as WandbLoggerSettings
from .tracker import track_job as track_job
from .wandb_run import is_logged_in_to_wandb as is_logged_in_to_wandb
