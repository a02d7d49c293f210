defaults:
  - evidential
  - _self_

name: binary_evidential
separate: false  # true trains a network for each class, as the paper does. false gives one backbone a head for each.
