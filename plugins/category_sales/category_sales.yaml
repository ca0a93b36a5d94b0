dataset: demo
text_encoder: tfidf
augmenter: category_sales
methods: [replay, content_knn]
