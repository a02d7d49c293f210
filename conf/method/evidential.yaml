defaults:
  - sgd
  - _self_

name: evidential
evidence: exp  # Or softplus, the papers' choice, which learns poorly with many classes.
kl_weight: 0   # Of the KL term against evidence for wrong classes. Sensoy et al. use 1.
kl_epochs: 10  # Over which that weight rises from 0.
