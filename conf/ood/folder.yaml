folder:
  name: folder
  root: null
