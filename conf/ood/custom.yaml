custom:
  name: custom
  _target_: ???
