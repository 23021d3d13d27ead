"""Trains scikit-learn's perceptron."""

from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier

x, y = make_classification(20_000, 100, n_informative=30, n_classes=10, random_state=0)
model = MLPClassifier((256, 128), random_state=0)
for _ in range(30):
    model.partial_fit(x[:18_000], y[:18_000], classes=range(10))
print(model.score(x[18_000:], y[18_000:]))
