"""Rounding-error bounds, derived from the dtypes and the length of a sum alone."""

BF16 = 2.0**-8  # unit roundoff: one rounding's relative error is at most this
FP32 = 2.0**-24
BF16_TINY = 2.0**-133  # the smallest subnormal: twice the most that an underflow can lose
FP32_TINY = 2.0**-149


def growth(*, bf16: int = 0, fp32: int = 0) -> float:
    """The most relative error that a term can gather in this many roundings."""
    return float((1 + BF16) ** bf16 * (1 + FP32) ** fp32 - 1)
