from .dashboard import workspace_for as workspace_for
from .settings import LoggerSettings as LoggerSettings
from .settings import Wandb as Wandb
from .tracker import tracked as tracked
from .wandb_run import is_logged_in as is_logged_in
