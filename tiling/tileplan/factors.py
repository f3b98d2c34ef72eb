"""Candidate sizes for cutting a length into pieces."""

from collections import Counter

from tileplan.errors import TilingError, require_divisor, require_int
from tileplan.primes import prime_factors
from tileplan.rounding import ceil_div

MAX_FACTORED = 2**64 - 1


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
