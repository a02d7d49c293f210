mnist:
  name: mnist
  root: null
