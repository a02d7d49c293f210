defaults:
  - sgd
  - _self_

name: ensemble
members: 5  # Networks to train. It can grow later: only the new ones are trained.
