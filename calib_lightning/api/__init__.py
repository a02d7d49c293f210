"""`evaluate`, `calibrate` and `audit`: the evaluation core for models and data that are already in memory."""
