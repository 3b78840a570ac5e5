"""Integer arithmetic for plans. Triton's own helpers take the host 3 us a call, and a plan makes dozens."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)
