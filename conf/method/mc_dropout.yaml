defaults:
  - sgd
  - _self_

name: mc_dropout
dropout: null  # The rate put before the last linear layer of a model that has no dropout. null is 0.2.

members: 30  # Dropout masks, whose probabilities are averaged. This can change without training again.
