"""Many runs side by side: means over seeds, and paired differences from the baseline."""
