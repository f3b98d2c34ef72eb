"""Exact arithmetic on sizes, and candidate sizes for cutting a length into pieces, from its prime factors."""

from collections import Counter
from itertools import count
from math import gcd

from tileplan.errors import TilingError, require_divisor, require_int

MAX_FACTORED = 2**64 - 1


# As Miller-Rabin bases, these make the test exact for every 64-bit number.
_SMALL_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)


def ceil_div(a: int, b: int) -> int:
    """Return how many pieces of `b` cover `a`: 10 rows in fours are 4 + 4 + 2.

    >>> ceil_div(10, 4)
    3
    """
    a = require_int("the dividend", a)
    return -(-a // require_divisor("the divisor", b, a))


def align_up(x: int, m: int) -> int:
    """Return the least multiple of `m` that is at least `x`.

    >>> align_up(33, 32)
    64
    """
    x = require_int("the size", x)
    m = require_divisor("the alignment", m, x)
    return x + -x % m


def input_rows(out: int, window: int, stride: int = 1, dilation: int = 1, length: int | None = None) -> int:
    """Return the span of input rows behind `out` consecutive outputs, clamped to `length` if given.

    With a window of 3, stride 2 and dilation 2, output 0 reads rows 0, 2, 4 and output 3 reads rows
    6, 8, 10, so four outputs span 11 rows. At stride 1, the halo for `plan` is `input_rows(1, ...) - 1`.

    >>> input_rows(4, 3, stride=2, dilation=2)
    11
    >>> input_rows(4, 3, stride=2, dilation=2, length=9)
    9
    """
    out = require_int("out", out)
    window = require_int("window", window, 1)
    stride = require_int("stride", stride, 1)
    dilation = require_int("dilation", dilation, 1)
    span = (out - 1) * stride + (window - 1) * dilation + 1 if out else 0
    return span if length is None else min(span, require_int("length", length))


def divisors(length: int) -> list[int]:
    """Return the sizes that leave no tail. `length` is positive and fits 64 bits.

    >>> divisors(12)
    [1, 2, 3, 4, 6, 12]
    """
    length = require_int("length", length, 1)
    if length > MAX_FACTORED:
        raise TilingError(f"length must be at most {MAX_FACTORED} to be factored, got {length}")
    found = [1]
    for prime, repeats in Counter(prime_factors(length)).items():
        found = [divisor * prime**power for divisor in found for power in range(repeats + 1)]
    return sorted(found)


def divisors_with_powers_of_two(length: int) -> list[int]:
    """Return the divisors and the powers of two up to `length`, so that a prime has a choice too.

    >>> divisors_with_powers_of_two(13)
    [1, 2, 4, 8, 13]
    """
    exact = divisors(length)
    return sorted({*exact, *(1 << power for power in range(exact[-1].bit_length()))})


def even_sizes(length: int) -> range:
    """Return the even numbers up to `length`.

    >>> list(even_sizes(7))
    [2, 4, 6]
    """
    return range(2, require_int("length", length) + 1, 2)


def shared_size(length: int, limit: int) -> int:
    """Return the least size that covers `length` in as few pieces as `limit` does.

    At most 9 at a time, 20 rows take three pieces: 7 + 7 + 6 shares them better than 9 + 9 + 2.

    >>> shared_size(20, 9)
    7
    """
    length = require_int("length", length, 1)
    return ceil_div(length, ceil_div(length, require_divisor("limit", limit, length)))


def prime_factors(n: int) -> list[int]:
    """Return the prime factors of a positive `n`, with repeats, in no particular order."""
    if n == 1:
        return []
    for prime in _SMALL_PRIMES:
        if n % prime == 0:
            return [prime, *prime_factors(n // prime)]
    if _is_prime(n):
        return [n]
    factor = _find_factor(n)
    return prime_factors(factor) + prime_factors(n // factor)


def _is_prime(n: int) -> bool:
    """Miller-Rabin, for an `n` that no small prime divides."""
    twos = ((n - 1) & (1 - n)).bit_length() - 1
    odd = (n - 1) >> twos
    return all(
        pow(base, odd, n) == 1 or any(pow(base, odd << shift, n) == n - 1 for shift in range(twos))
        for base in _SMALL_PRIMES
    )


def _find_factor(n: int) -> int:
    """Pollard's rho: a proper factor of a composite `n`, in about its fourth root of steps."""
    shifts = count(1)
    factor = n
    while factor == n:
        shift = next(shifts)
        slow, fast, factor = 2, 2, 1
        while factor == 1:
            slow = (slow * slow + shift) % n
            fast = ((fast * fast + shift) ** 2 + shift) % n
            factor = gcd(slow - fast, n)
    return factor
