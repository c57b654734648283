"""How many programs and warps a kernel gets."""

SUMMING_PROGRAMS = 264  # that each add up a weight's gradient over some tokens: two for each SM of an H100
MOST_WARPS = 16


def padded(size: int) -> int:
    """Triton's tiles are powers of two."""
    return 1 << (size - 1).bit_length()


def warps_for(elements: int, per_warp: int = 512) -> int:
    return max(1, min(MOST_WARPS, elements // per_warp))
