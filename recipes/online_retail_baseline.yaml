# The SHA paper's balanced control: one encoder, trained on real orders.
extends: sha_protocol.yaml
dataset: online_retail
customer_ids: false
methods: [gnn]
