# Tables 3 and 6: each encoder, trained on real orders.
extends: ../online_retail_baseline.yaml
seeds: [0, 1, 2, 3, 4]
sweep: {encoder: [hgt, gat, sage]}
compare: {headline: [uniform, all, roc_auc]}
