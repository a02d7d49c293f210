parquet:
  name: parquet       # The data set whose images are the outliers.
  root: null          # A copy of it that you have.
  image_column: null  # The column of images. null takes the only one.
  label_column: null  # The column of labels.
