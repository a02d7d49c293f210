# @package _global_
# A first run, with no download. It trains on 50 digits and tests on 1,300, so that there are mistakes to look at.
trainer:
  max_epochs: 30
data:
  test: 0.7235
  validation: 0.35
  holdout: 0.55
  batch_size: 10
  shift: 0
method:
  members: 10
  predictors: [sgd, swagbm]
corruption:
  limit: 150
attack:
  budgets: [16/255]
  limit: 30
