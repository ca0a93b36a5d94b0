# The default method against the SHA paper's system and a simple content baseline.
dataset: {name: online_retail, returns: drop}
methods: [replay, hybrid, content_knn]
evaluation: {protocols: [ranking, audience]}
seeds: [0, 1, 2, 3, 4]
