"""`cached_property` as Python 3.12 has it, with no lock.

In 3.11 one lock serves every instance. Threads then queue for it, and a fork while it is held hangs the child.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: object, owner: type | None = None) -> object:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
