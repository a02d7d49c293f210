cifar10:
  name: cifar10
  root: null
