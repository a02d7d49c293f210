# _target_ is called with any further +data.x=, and with root if it takes that.
defaults:
  - folder
  - _self_

name: custom
_target_: ???  # Your function or class, which gives a Dataset, a dict of them by split, or a LightningDataModule.
