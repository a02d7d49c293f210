pgd:
  kind: pgd
  budgets: [1/255, 2/255, 3/255, 4/255, 5/255, 6/255, 7/255, 8/255]
  limit: 1000
  steps: 50
  step_size: 0.25  # As a share of the budget.
