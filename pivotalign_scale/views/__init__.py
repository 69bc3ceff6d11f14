"""Weak and strong views, made in batches on the device and drawn per image.

An image's view must not depend on the batch around it, down to the last bit. So sums over pixels are taken in
integers, and floats meet only in elementwise arithmetic: matrix products, float sums, `lerp` and `addcmul` may
round differently as the batch grows. For the same reason sines and exponentials are taken in float64, then rounded.
"""

from pivotalign_scale.views.pipeline import Views

__all__ = ["Views"]
