datasets:
- name: synthetic-db2
  builtin: synthetic-db2
  simulate:
    users: 30
    transactions: 600
  user: user
  item: category
  context:
  - intent
  - purpose
  time: time
  order: order
  split:
    by: kfold
    together: rows
    folds: 2
seed: 0
exclude_seen: false
metrics:
- ndcg
- map
- mrr
- hit_rate
- catalog_coverage
- novelty
- diversity
- repeat_precision
- repeat_recall
- repeat_f
- new_precision
- new_recall
- new_f
methods:
- uncontextual
- epf
k:
- 4
tune: {}
neighbors:
- 3
- 9
