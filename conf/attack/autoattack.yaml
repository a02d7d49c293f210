autoattack:
  kind: autoattack
  budgets: [8/255]
  limit: 1000
