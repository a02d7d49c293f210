format: 1
made_by: audit
inputs: 9503701c1c7d60d7
data:
  name: folder
  root: null
  image_column: null
  label_column: null
  image_size: null
  limit_train: null
  limit_test: null
  validation: 0.1
  holdout: 0.05
  test: 0.2
  split_seed: 0
  batch_size: 64
  eval_batch_size: 128
  flip: true
  shift: 4
  min_crop_area: null
  resident_gb: 2.0
  workers: null
  classes: null
  calibration: 0.4
  skip_damaged: false
corruption:
  severities: null
  limit: null
  root: null
  seed: 0
  constants: auto
  frost_photographs: null
attack:
  budgets: null
  limit: null
  threats:
  - white_box
  transfer_from: null
  batch_size: 128
  seed: 0
abstention:
  risk: 0.05
  confidence: 0.95
  score: one_minus_confidence
  set_coverage: 0.9
  set_confidence: 0.95
report:
  resamples: 1000
  corruptions: null
