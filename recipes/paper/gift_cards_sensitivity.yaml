# Table 8: the share k of active customers that a large helper donor lends.
extends: ../amazon_enhanced.yaml
methods: [augmented]
seeds: [0, 1, 2, 3, 4]
sweep:
  encoder: [hgt, gat, sage]
  augmenter.active_share: [0.1, 0.2, 0.4, 0.6, 0.8, 1.0]
compare: {headline: [uniform, cold_product, roc_auc]}
