"""Points: the nearest discs at each pixel, compositing, and both fused."""
