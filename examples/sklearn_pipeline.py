"""A probe in a scikit-learn pipeline: how many principal components does it take to read a text's tone?"""

from pathlib import Path

import numpy
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from transformers import pipeline

from lingprobe import SoftmaxProbe

lines = Path(__file__).with_name("tone.tsv").read_text(encoding="utf-8").splitlines()
labels, texts = zip(*(line.split("\t") for line in lines if not line.startswith("#")), strict=True)
states = pipeline("feature-extraction", "distilbert/distilgpt2", device="cpu")(list(texts))
X = numpy.stack([numpy.mean(own[0], axis=0) for own in states])

search = GridSearchCV(make_pipeline(PCA(random_state=0), SoftmaxProbe()), {"pca__n_components": [1, 4, 16]}, cv=3)
search.fit(X, numpy.array(labels))
for options, score in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True):
    print(f"{options['pca__n_components']:2} components: {score:.0%}")
