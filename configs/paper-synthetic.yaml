# The paper's grid on simulated data with the published shapes of its three private datasets.
# `effect` is the share of purchases that context decides; at 0, context says nothing about the item.
datasets:
  - {builtin: synthetic-db1, simulate: {effect: 0.3, seed: 0}}
  - {builtin: synthetic-db2, simulate: {effect: 0.3, seed: 0}}
  - {builtin: synthetic-db3, simulate: {effect: 0.3, seed: 0}}
methods: [uncontextual, epf, weight_pof, filter_pof, mdl1, mdl2, mdl3, mdl4]
similarity: corated             # both norms over shared items, as equations 2c and 3 are printed
neighbors: [30, 50, 80, 120, 200]
thresholds: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
strategies: [find_good, top_k]
k: [1, 2, 3, 4]
