datasets:
- name: synthetic orders
  user: user
  item: item
  context:
  - season
  - day
  time: time
  order: order
  value: price
  keep: []
  drop: []
  split:
    by: time
    at: '2020-03-01T00:00:00'
seed: 0
queries: per_order
exclude_seen: false
metrics:
- ndcg
- value_recall
- catalog_coverage
neighbors:
- 3
- 10
levels:
- C1
- - day
methods:
- uncontextual
- epf
- personal_frequency
k:
- 3
tune: {}
average: pooled
