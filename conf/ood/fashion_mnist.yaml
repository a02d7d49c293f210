fashion_mnist:
  name: fashion_mnist
  root: null
