dataset: demo
text_encoder: tfidf
encoder: ngcf
methods: [hybrid]
