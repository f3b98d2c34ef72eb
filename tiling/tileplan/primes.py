"""Prime factors of 64-bit lengths, without trial division up to the square root."""

from itertools import count
from math import gcd

# As Miller-Rabin bases, these make the test exact for every 64-bit number.
_SMALL_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)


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
