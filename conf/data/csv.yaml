# A table with a row for each image file: CSV, a spreadsheet, Parquet or JSON lines.
defaults:
  - folder
  - _self_

name: csv
