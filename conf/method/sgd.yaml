# Plain training. Every other method starts from these settings.
name: sgd
predictors: null            # Report only these, such as [sgd,swagbm]. null is all that the method has.
calibrators: [temperature]  # Also vector and dirichlet. [] leaves out the calibrated rows.
tune_on: clean              # corrupted fits those, and all that is auto, on validation images under the extra corruptions.
