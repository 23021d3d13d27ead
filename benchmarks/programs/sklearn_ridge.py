"""Cross-validates a ridge regression."""

from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score

features, targets = make_regression(40_000, 600, n_targets=8, noise=300, random_state=0)

for power in range(-2, 8):
    print(cross_val_score(Ridge(10.0**power), features, targets).mean())
