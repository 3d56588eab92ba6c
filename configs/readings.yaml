# The 2012 paper's eight methods under each reading of its equations.
# Compare them with: carsbench table --methods all --by similarity,neighborhood,unrated
datasets:
  - builtin: journey-season
  - builtin: journey-occasion
  - builtin: journey-section
methods: [uncontextual, epf, weight_pof, filter_pof, mdl1, mdl2, mdl3, mdl4]
similarity: [cosine, corated]
neighborhood: [per_query, per_item]
unrated: [ignore, zero]
strategies: [find_good, top_k]
k: [1, 4]
metrics: []
