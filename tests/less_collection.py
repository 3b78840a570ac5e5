"""A pytest plugin that makes Python look for reference cycles less often.

With torch imported, each full search visits a million objects. At the default rate that takes a third of the time of
Triton's front end.
"""

import gc

gc.set_threshold(50_000, 20, 20)
