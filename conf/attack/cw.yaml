cw:
  kind: cw
  budgets: [0.125, 0.25, 0.5]  # L2 distances within which it counts as a success. One search serves them all.
  limit: 1000
  steps: 1000
  searches: 5                  # Rounds of the binary search for the constant that weighs the loss against the distance.
  initial_constant: 0.1        # The first such constant. It is multiplied by ten after each round that fails.
  learning_rate: 0.01          # The rate of the search's Adam.
  confidence: 10               # The margin sought between the log-probabilities of a wrong class and the right one.
