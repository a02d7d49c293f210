cifar100:
  name: cifar100
  root: null
