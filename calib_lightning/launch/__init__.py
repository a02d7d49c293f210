"""Where a job runs: in this process or in workers, on which devices, and as part of which sweep."""
