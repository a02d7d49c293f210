"""Running predictors over test images, to make records."""
