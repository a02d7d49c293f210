from .auditing import audit as audit
from .calibrating import calibrate as calibrate
from .command import Command as Command
from .command import Outcome as Outcome
from .in_memory import evaluate as evaluate
from .results import Results as Results
from .subjects import as_predictor as as_predictor
from .subjects import count_classes as count_classes
