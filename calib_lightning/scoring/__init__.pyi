from .predictions import Predictions as Predictions
from .predictions import read_predictions as read_predictions
from .settings import ScoreSettings as ScoreSettings
from .several_labels import read_several_labels as read_several_labels
