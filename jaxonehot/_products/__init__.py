"""Products whose derivatives are exact at zeros.

    products.py         the public functions, their primitive, and the choice of a method
    zero_counting.py    values and first derivatives, by counting zeros and dividing
    scans.py            running products and higher derivatives, with no division
    scaled.py           numbers as a mantissa and an exponent, which both methods multiply

A real value or first derivative takes the first method here that applies. Complex factors and
higher derivatives always take the last.

1. For `2**14` or more float32 or 16-bit factors on one CPU device, `prod` along one axis of at most
   8, and `cumprod` where its growth is bounded, multiply in plain float64.
2. `prod` counts zeros and infinities, multiplies the rest in blocks, and divides by each factor.
3. On a CPU, `segment_prod` makes the same counts by scatter-add. It sums float64 logarithms, or for
   float64 factors multiplies mantissas in by scatter.
4. Anything else is a scan of scaled numbers. `segment_prod` first sorts its ids, which is the one
   step that is not linear in time.
"""

from jaxonehot._products.products import cumprod, prod, segment_prod

__all__ = ["cumprod", "prod", "segment_prod"]
