"""The Ascend chips that the kernels are written for. setup.py reads this file too, so it does not import torch."""

import re

FAMILIES = "A2 (910B), A3 (910C) and 950"
# A family, or a chip's name as the driver gives it. "Ascend910B" with no digit after it is an older generation.
_ARCHITECTURES = {
    r"A2|A3|(Ascend)?910(B\d|_93).*": "dav-2201",
    r"(Ascend)?950.*": "dav-3510",
}


def architecture(chip: str) -> str | None:
    """What CANN's compiler calls the chip's cores, or None for a chip that we do not know."""
    return next((name for pattern, name in _ARCHITECTURES.items() if re.fullmatch(pattern, chip, re.IGNORECASE)), None)
