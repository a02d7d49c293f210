digits:
  name: digits
