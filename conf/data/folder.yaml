# Class folders. Every other data set starts from these settings.
name: folder         # Which data set: set it with data=.
root: null           # A copy that you have: torchvision's files, IDX, Parquet, class folders or, for csv, a table.
layout: auto         # auto finds parts such as seg_train/, and asks if in doubt. plain takes all but train/, test/ and val/ for classes.
train_folder: null   # The folder in the root that holds the training images' class folders. null finds it.
test_folder: null    # The same for the test images.
image_column: null   # The column of images in Parquet, or of their files in a table. null takes the only one.
label_column: null   # The column of labels. null finds it by its header, such as label.
split_column: null   # A table's column of train, validation, holdout and test. null takes one named split, and false none.
group_column: null   # The column of groups that no split divides. null takes one such as patient whose values repeat, and false none.
duplicates: group    # group keeps copies and near copies of an image in one split. keep leaves them where they fall.
slice_columns: []    # Columns to break the results down by, such as [camera,sex].
sheet: null          # Which sheet of a workbook that has several.
encoding: null       # Of a table that is text, such as cp1251. null takes UTF-8 or UTF-16, and failing those a western one.
labels_as_written: false  # Take cells such as "cat, dog" or 0.3 for classes, and not for several labels or soft ones.
image_folder: null   # The folder that a table's paths start from. null is the table's own.
image_size: null     # Pixels a side. null keeps the size of small images of one size, and gives others the model's.
resize: null         # crop keeps an image's centre, and squash all of it. null is squash, but crop for a model that is tested as it is.
reduce_jpeg: null    # Decode a large JPEG at a half to an eighth of its size. null does, but not for a model that is tested as it is.
pixel_range: auto    # The values of black and white in images of more than 8 bits, such as [0,4095]. auto finds them, and whole does so with no clipping.
page: null           # Which page or frame to read, from 0, of a file that has several. null refuses such files.
classes: null        # The model's outputs in order: a list, or a file of names. null sorts those of the data.
skip_damaged: false  # Leave out the images that cannot be read.

limit_train: null  # Use this many training images: a seeded, stratified sample, taken before the two splits below.
limit_test: null   # Use this many test images.
validation: 0.1    # The share of the training set on which calibrators and scales are chosen.
holdout: auto      # The share that is kept for abstention's guarantees alone. auto sizes it for abstention.risk.
test: 0.2          # The share for testing, if the data has no test part of its own.
calibration: null  # For a model that is tested as it is: the share of test images kept for calibrators and thresholds.
folds: null        # Cross-validate with this many folds, such as 5, in place of a holdout and a test share.
split_seed: 0      # Decides which image goes into which split.

batch_size: 64         # Images in a training step, over all devices.
eval_batch_size: null  # Images in a forward pass of evaluation. null is 128, and more for small images on a GPU.
flip: false            # Mirror half of the training images.
shift: 4               # Move training images by up to this many pixels.
min_crop_area: null    # If set, train on random resized crops of at least this share of an image.

resident_gb: 2  # A split up to this size stays on the device as uint8. A larger one is streamed.
workers: null   # Processes that decode images. null is one less than the cores, up to 8.
