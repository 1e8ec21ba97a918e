"""Settings that make scikit-learn an oracle."""

from sklearn import linear_model

EXACT = {"solver": "saga", "tol": 1e-12, "max_iter": 100_000, "random_state": 0}
NEWTON = {"solver": "newton-cg", "tol": 1e-12, "max_iter": 1000}


def in_every_version(settings):
    """Older versions of scikit-learn, which default to a ridge, heed an l1_ratio only if ``penalty`` says so."""
    is_older = linear_model.LogisticRegression().get_params().get("penalty") == "l2"
    return {**settings, "penalty": "elasticnet"} if is_older and {"l1_ratio", "l1_ratios"} & {*settings} else settings
