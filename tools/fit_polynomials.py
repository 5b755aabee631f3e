"""Fits the polynomials in math/functions.inc and in src/cpu/elementwise/real-inl.hpp."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.special import erfcx

Array = NDArray[np.float64]


def minimax(basis: Array, target: Array, tolerance: Array) -> tuple[Array, float]:
    """The coefficients that minimize max |basis @ c - target| / tolerance, and that maximum."""
    scaled, wanted = basis / tolerance[:, None], target / tolerance
    slack = -np.ones((len(target), 1))
    result = linprog(
        np.append(np.zeros(basis.shape[1]), 1),
        A_ub=np.block([[scaled, slack], [-scaled, slack]]),
        b_ub=np.concatenate([wanted, -wanted]),
        bounds=(None, None),
    )
    return result.x[:-1], result.x[-1]


def report(name: str, fit: tuple[Array, float]) -> None:
    coefficients = ", ".join(f"{np.float32(c)!s}f" for c in fit[0])
    print(f"{name}: {coefficients}; relative error {fit[1] * 1e-6:.1e}")


def main() -> None:
    # 2^f = 1 + f P(f). The constant is fixed so that exp2(0) is exact.
    f = np.linspace(-0.5, 0.5, 2001)
    report("exp2", minimax(f[:, None] ** np.arange(1, 6), 2**f - 1, 1e-6 * 2**f))

    # Mills' ratio Phi(-a) / phi(a) = N(a) / D(a), both monic. Each round solves the linear problem
    # N - ratio * D = 0, weighted by the last D. The contract allows 25 times the error beyond 4.
    a = np.linspace(0, 12.5, 2001)
    mills = np.sqrt(np.pi / 2) * erfcx(a / np.sqrt(2))
    tolerance = 1e-6 * mills * np.where(a <= 4, 1, 25)
    powers = a[:, None] ** np.arange(5)
    basis = np.hstack([powers[:, :3], -mills[:, None] * powers[:, :4]])
    denominator = (1 + a) ** 4
    for _ in range(8):
        fit = minimax(basis, mills * powers[:, 4] - powers[:, 3], tolerance * denominator)
        denominator = powers @ np.append(fit[0][3:], 1)
    report("normal_tail, N then D", fit)


if __name__ == "__main__":
    main()
