defaults:
  - folder
  - _self_

name: parquet
