"""A saved model with some of its content changed."""

import copy
import json
from functools import reduce
from operator import getitem

import fastlogit


def load_changed(content, changes, path):
    content = copy.deepcopy(content)
    for place, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
        reduce(getitem, parents, content)[last] = value
    path.write_text(json.dumps(content))
    return fastlogit.load(path)
