"""Reading predictions that were made elsewhere: file → table → columns → log-probabilities and labels."""
