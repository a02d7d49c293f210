parquet:
  name: parquet
  root: null
  image_column: null
  label_column: null
