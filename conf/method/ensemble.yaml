defaults:
  - sgd
  - _self_

name: ensemble
members: 5  # It can grow later: only the new members are trained.
