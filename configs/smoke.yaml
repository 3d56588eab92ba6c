# A tiny run on synthetic data, to see that an installation works.
datasets:
  - builtin: synthetic-db2
    simulate: {users: 60, transactions: 1500}
methods: [uncontextual, epf, weight_pof, filter_pof, mdl1]
k: [1, 4]
