"""Reading predictions that were made elsewhere: table → columns → log-probabilities and labels.

There is one rule: use what the headers and the settings prove, and otherwise ask for the setting that would.
"""
