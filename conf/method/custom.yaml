defaults:
  - sgd
  - _self_

name: custom
_target_: ???  # Your subclass of calib_lightning.Classifier. Any further +method.x= goes to its constructor.
members: null  # The draws, if your class has sample(seed). null is 30.
