elastic_transform:
  names: elastic_transform
  severities: [1, 2, 3, 4, 5]
