pgd:
  kind: pgd        # Which attack.
  budgets: [1/255, 2/255, 3/255, 4/255, 5/255, 6/255, 7/255, 8/255]  # The largest perturbations, in its own norm and in pixel units of [0, 1].
  limit: 1000      # How many test images it attacks.
  steps: 50        # Gradient steps.
  step_size: 0.25  # The length of a step, as a share of the budget.
