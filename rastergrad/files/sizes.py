"""Image sizes, as (height, width), at other scales."""


def scaled_size(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def size_within(size: tuple[int, int], longest: int) -> tuple[int, int]:
    return scaled_size(size, min(longest / max(size), 1))
