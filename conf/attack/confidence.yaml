confidence:
  kind: confidence
  budgets: [1/255, 2/255, 4/255, 8/255]
  limit: 1000
  steps: 50
  step_size: 0.25  # The length of a step, as a share of the budget.
