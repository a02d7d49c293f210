pgd_l2:
  kind: pgd_l2
  budgets: [0.125, 0.25, 0.5]
  limit: 1000
  steps: 50
  step_size: 0.25  # The length of a step, as a share of the budget.
