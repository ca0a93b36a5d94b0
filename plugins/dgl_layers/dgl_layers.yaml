dataset: demo
text_encoder: tfidf
methods: [hybrid]
sweep:
  encoder: [dgl_sage, dgl_gat, dgl_max_pool]
