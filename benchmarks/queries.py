"""Attacks without gradients, on networks that are trained here from a directory of CWRU files.

python benchmarks/queries.py CWRU_DIRECTORY [--networks wide dense] [--only transfer scores labels]

The first table sets `transfer` beside SAEM and transferred PGD, all from one WDCNN surrogate and the same data, at
L∞ 0.3. SAEM is shown at the best of a grid of settings, chosen on these very targets. The second gives the fraction
that `auto` has broken after so many queries, at twice the budget that breaks half of the examples with gradients.
Times are CPU time.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from networks import NETWORKS, load_or_train, load_z_scored_cwru
from tabulate import tabulate

import shaketable as st
from shaketable.core.seeding import seed_generators
from shaketable.models.reference import wdcnn

SAEM = [
    {"name": "saem", "beta": beta, "windows": windows, "steps": steps, "targeted": targeted}
    for beta, windows, steps, targeted in product([10, 100, 1000], [(128,), (128, 1024)], [30], [False, True])
]
QUERIES = [1, 30, 100, 300, 1000]


def measure_transfer(attack, networks, test, attacker):
    """The attack asks no model, so its signals are made once and replayed on each."""
    started = time.process_time()
    outcome = st.evaluate(attacker["surrogates"][0], test.x, test.y, st.Linf(0.3), attack, **attacker)
    seconds, signals = time.process_time() - started, torch.from_numpy(outcome.adversarial)
    success = {
        name: float((network(signals).argmax(1) != test.y)[network(test.x).argmax(1) == test.y].float().mean())
        for name, network in networks.items()
    }
    return success | {"mean": np.mean(list(success.values())), "seconds": seconds}


def compare_transfers(networks, test, attacker):
    tuning = [measure_transfer(settings, networks, test, attacker) for settings in SAEM]
    best = max(range(len(SAEM)), key=lambda index: tuning[index]["mean"])
    print("SAEM did best as", SAEM[best])
    rows = [
        {"attack": name} | measure_transfer(name, networks, test, attacker) for name in ("pgd-transfer", "transfer")
    ]
    return [rows[0], {"attack": "saem"} | tuning[best], rows[1]]


def count_queries(networks, test, attacker, accesses):
    for name, network in networks.items():
        eps = float(f"{2 * np.median(st.safety_margin(network, test.x, test.y, st.Linf(0.1)).budget):.2g}")
        for access, knowledge in product(accesses, (attacker, {})):
            started = time.process_time()
            outcome = st.evaluate(network, test.x, test.y, st.Linf(eps), access=access, **knowledge)
            seconds = time.process_time() - started
            spent = np.where(outcome.robust, np.inf, outcome.queries)[outcome.correct]
            yield (
                {"network": name, "L∞": eps, "access": access, "surrogates": "yes" if knowledge else "no"}
                | {str(queries): np.mean(spent <= queries) for queries in QUERIES}
                | {"seconds": seconds}
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cwru", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parts = ["transfer", "scores", "labels"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--examples", type=int, default=50)
    parser.add_argument("--cache", type=Path, default=Path("build/networks"), help="where trained weights are kept")
    options = parser.parse_args()

    data = load_z_scored_cwru(options.cwru)
    test = data.test[torch.linspace(0, len(data.test) - 1, options.examples).long()]
    networks = {name: load_or_train(name, data, options.cache) for name in options.networks}
    with seed_generators(0) as generator:
        attacker = {"known": (data.train.x, data.train.y), "surrogates": [wdcnn(data, generator)]}

    if "transfer" in options.only:
        print(tabulate(compare_transfers(networks, test, attacker), "keys", "pipe", floatfmt=".2f"), flush=True)
    if accesses := [access for access in options.only if access != "transfer"]:
        print(tabulate(count_queries(networks, test, attacker, accesses), "keys", "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    main()
