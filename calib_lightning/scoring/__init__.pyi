from .predictions import Predictions as Predictions
from .predictions import read_predictions as read_predictions
from .settings import ScoreSettings as ScoreSettings
