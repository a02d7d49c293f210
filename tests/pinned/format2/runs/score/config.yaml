format: 2
made_by: task=score
inputs: c0a8f8d4239dbff9
file: predictions.csv
labels: null
seed: 0
score:
  values: auto
  columns: null
  label: null
  predicted: null
  confidence: null
  id: null
  classes: null
  positive: null
  calibration: 0.5
  calibrators:
  - temperature
  label_offset: null
  by_row: false
  header: null
  sheet: null
  member_axis: null
abstention:
  risk: 0.3
  confidence: 0.95
  score: one_minus_confidence
  set_coverage: 0.9
  set_confidence: 0.95
  per_class: false
report:
  resamples: 20
  corruptions: null
  baseline: null
  figures: false
  images: true
  formats:
  - png
  - pdf
  style: []
