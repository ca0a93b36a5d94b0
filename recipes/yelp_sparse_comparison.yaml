# The GCLNT paper's main comparison, where most customers and products are cold.
# Add --set dataset.path=DIR, with the split of Ren et al. (WSDM 2024) as adjacency lists.
# The settings are the best on validation in yelp_sparse_tuning.yaml.
extends: gclnt_protocol.yaml
dataset: adjacency_lists
training: {epochs: 40, learning_rate: 0.02, validate_every: 4, patience: 40}
methods:
  - {name: lightgcn, l2: 0.01}
  - {name: sgl, l2: 0.01, contrast_batch: 1024, contrast: 0.03}
  - {name: xsimgcl, l2: 0.01, contrast_batch: 1024, contrast: 0.03}
  - {name: gclnt, l2: 0.01, contrast_batch: 1024, contrast: 0.03}
seeds: [0, 1, 2]
