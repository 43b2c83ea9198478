"""How often LiNGAM finds the causal order, beside the lingam package."""

import warnings

import lingam
import numpy as np

import sokolstat as ss
from tests.ica.mixtures import acyclic, is_causal


def order_recovery(runs=100):
    print("Orders of 5 variables in 100 runs: lingam right | ours right, wrong, best guess right")
    peers = {"direct": lingam.DirectLiNGAM, "ica": lambda: lingam.ICALiNGAM(random_state=0)}
    for rows in (2000, 300):
        for law in ("uniform", "laplace", "t5", "gaussian"):
            counts = np.zeros((2, 4), int)
            for seed in range(runs):
                x, effects = acyclic(seed, 5, rows, law, spread=6)
                for row, (method, peer) in zip(counts, peers.items(), strict=True):
                    found = ss.ica.lingam(x, method=method)
                    orders = peer().fit(x).causal_order_, found.order, found.candidate.order
                    theirs, ours, guess = (is_causal(order, effects) for order in orders)
                    row += [theirs, ours, found.identified.all() and not ours, guess]
            print(f"  {rows:5} {law:9} direct {counts[0]}  ica {counts[1]}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ss.enable_x64()
    order_recovery()
