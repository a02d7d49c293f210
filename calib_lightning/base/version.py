"""The release, which every run and bundle records."""

VERSION = "0.2.0"
