"""Chooses the number of neighbours for a classifier."""

from sklearn.datasets import make_classification
from sklearn.neighbors import KNeighborsClassifier

features, labels = make_classification(130_000, 64, n_informative=24, n_classes=5, random_state=0)

for count in (1, 5, 15):
    model = KNeighborsClassifier(count).fit(features[:100_000], labels[:100_000])
    print(model.score(features[100_000:], labels[100_000:]))
