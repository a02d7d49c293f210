# Plain training. Every other method starts from these settings.
name: sgd                   # Which method: set it with method=.
predictors: null            # Report only these, such as [sgd,swagbm]. null is all that the method has.
calibrators: [temperature]  # Each adds a calibrated variant of every predictor: temperature, vector, dirichlet or {_target_:my.Own}. [] is none.
tune_on: clean              # What calibrators and all that is auto are fitted on: clean or corrupted validation images.
