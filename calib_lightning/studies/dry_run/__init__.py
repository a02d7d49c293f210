"""`dry_run`: every stage of a study for a few steps at full model size, and a forecast of the whole from that.

`workload` counts what a study has to do, `rehearsal` shrinks it, and `forecast` runs that and scales it up again.
"""
