dataset: demo
text_encoder: tfidf
augmenter: price_band
methods: [replay, content_knn]
