"""What several layers must agree on about their input: names, sizes and limits."""
