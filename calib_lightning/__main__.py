"""`python -m calib_lightning`."""

from calib_lightning.cli import main

if __name__ == "__main__":
    main()
