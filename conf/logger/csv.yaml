name: csv  # Where a run is logged: set it with logger=.
