# Online Retail II (CC BY 4.0), at the level of single products. Downloaded on first use (46 MB).
datasets:
  - builtin: online-retail
    context: [season, holiday]
    split: {by: time, at: 2010-12-01}  # the first year trains, the second tests
methods: [uncontextual, epf, weight_pof, filter_pof, mdl1]
neighbors: 80
thresholds: 0.1
strategies: [find_good, top_k]
k: [1, 2, 3, 4]
