# The grid of Panniello and Gorgoglione (2012): 2,000 experiments.
# The paper's datasets are private, so three views of The Complete Journey stand in for them.
# This reproduces the procedure, not the paper's numbers. See docs/data.md for the data's terms.
datasets:
  - builtin: journey-season     # for DB1
  - builtin: journey-occasion   # for DB2
  - builtin: journey-section    # for DB3
levels: [C1, C2]
methods: [uncontextual, epf, weight_pof, filter_pof, mdl1, mdl2, mdl3, mdl4]
similarity: corated             # both norms over shared items, as equations 2c and 3 are printed
neighbors: [30, 50, 80, 120, 200]
thresholds: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
strategies: [find_good, top_k]
k: [1, 2, 3, 4]
metrics: []                     # the paper's five alone
