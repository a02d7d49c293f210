apgd:
  kind: apgd
  budgets: [8/255]
  limit: 1000
  steps: 50    # Gradient steps in each run. A run takes only the images that the earlier ones left right.
  restarts: 7  # Runs that aim at any wrong class.
  targets: 3   # Further runs, each of which aims at one of the likeliest wrong classes.
