# @package _global_
# A first run, with no download. It trains on few digits and tests on many, so that there are mistakes to look at.
trainer:
  max_epochs: 30
data:
  test: 0.7
  validation: 0.3
  holdout: 0.5
  batch_size: 16
  shift: 0
method:
  members: 10
  predictors: [sgd, swagbm]
corruption:
  limit: 200
attack:
  budgets: [8/255]
  limit: 50
