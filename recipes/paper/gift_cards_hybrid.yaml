# Tables 11 and 13: the hybrid against the baseline, and against one network trained jointly.
extends: ../amazon_enhanced.yaml
methods: [gnn, hybrid, {name: augmented, label: joint, with_real_orders: true}]
seeds: [0, 1, 2, 3, 4]
sweep:
  encoder, augmenter.active_share: [[hgt, 1.0], [gat, 0.6], [sage, 0.2]]
compare: {headline: [uniform, all, roc_auc]}
