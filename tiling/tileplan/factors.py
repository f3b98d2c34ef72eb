"""Candidate sizes for cutting a length into pieces, from its prime factors."""

from collections import Counter
from itertools import count
from math import gcd

from tileplan.errors import TilingError, require_divisor, require_int
from tileplan.rounding import ceil_div

MAX_FACTORED = 2**64 - 1


# As Miller-Rabin bases, these make the test exact for every 64-bit number.
_SMALL_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)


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
