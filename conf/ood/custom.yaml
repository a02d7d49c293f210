custom:
  name: custom
  _target_: ???  # Your function or class, which gives a Dataset of outliers.
