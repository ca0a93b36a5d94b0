# The SHA paper's baseline on DataCo: one encoder, trained on real orders.
# Add --set dataset.path=DataCoSupplyChainDataset.csv.
extends: sha_protocol.yaml
dataset: dataco
customer_ids: false
methods: [gnn]
