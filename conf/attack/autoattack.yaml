autoattack:
  kind: autoattack
  budgets: [8/255]  # The largest perturbations, in its own norm and in pixel units of [0, 1].
  limit: 1000
