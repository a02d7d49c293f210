imagenet:
  name: imagenet
  root: null
