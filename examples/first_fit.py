"""Which tumours are malignant? The Wisconsin breast cancer data (Wolberg, Street and Mangasarian, CC BY 4.0)."""

from sklearn.datasets import load_breast_cancer

import fastlogit

data = load_breast_cancer()
columns = [list(data.feature_names).index(name) for name in ("mean radius", "mean texture", "mean concavity")]
X, y = data.data[:, columns], data.target_names[data.target]

model = fastlogit.fit(X, y, positive="malignant")
print("x0, x1 and x2 are the mean radius, texture and concavity of the cell nuclei.\n")
print(model.summary())
print(f"\nCross-validated AUC: {fastlogit.cross_validate(X, y, positive='malignant').auc.mean():.3f}")
