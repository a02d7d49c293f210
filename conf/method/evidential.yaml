defaults:
  - sgd
  - _self_

name: evidential
evidence: exp  # From outputs to evidence: exp, or softplus, the papers' choice, which learns poorly with many classes.
kl_weight: 0   # The weight of the KL term against evidence for wrong classes. Sensoy et al. use 1.
kl_epochs: 10  # Epochs over which that weight rises from 0.
correct_evidence_weight: 0  # The weight of the term that rewards evidence for the right answer.
