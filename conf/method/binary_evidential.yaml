defaults:
  - evidential
  - _self_

name: binary_evidential
separate: false  # true trains a network for each class, as the paper does. false gives one backbone a head for each.
correct_evidence_weight: 1  # The weight of the term that rewards evidence for the right answer. 0 is the paper's loss.
