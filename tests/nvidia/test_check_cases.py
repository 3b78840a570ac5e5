"""`check` reaches every schedule of this chip."""

from plans.check_cases import test_check_reaches_every_schedule, test_one_size_does_not  # noqa: F401
