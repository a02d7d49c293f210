quick_fgsm:
  kind: fgsm
  budgets: [2/255]  # The largest L∞ perturbations, in pixel units of [0, 1].
  limit: 100
quick_pgd:
  kind: pgd
  budgets: [2/255]  # The largest L∞ perturbations, in pixel units of [0, 1].
  limit: 100
  steps: 10
  step_size: 0.25
