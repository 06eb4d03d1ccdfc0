"""Sets `auto` beside its peers, in one run, on networks that are trained here from a directory of CWRU files.

python benchmarks/strength.py CWRU_DIRECTORY [--held-out] [--peers apgd-t] [--margins] [--device cuda]
"""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import peers
import torch
from held_out import HELD_OUT_NETWORKS
from networks import NETWORKS, get_builder, load_or_train, load_z_scored_cwru
from tabulate import tabulate

import shaketable as st

PEERS = {"autoattack": peers.run_autoattack, "apgd-t": peers.run_apgd_t}


def run_auto(model, x, y, norm, eps):
    return torch.from_numpy(st.evaluate(model, x, y, getattr(st, norm)(eps)).adversarial).to(x)


def run_safety_margin(model, x, y):
    return torch.from_numpy(st.safety_margin(model, x, y, st.L2(1)).adversarial).to(x)


def time_attack(attack, model, x, y, *threat):
    """The size of each perturbation that fools the model, or infinity, and the seconds that they all took."""
    started = time.perf_counter()
    signals = attack(model, x, y, *threat).detach()
    sizes = (signals - x).flatten(1).norm(torch.inf if "Linf" in threat else 2, dim=1).cpu()
    seconds = time.perf_counter() - started
    return sizes.where((model(signals).argmax(1) != y).cpu(), torch.inf), seconds


def compare_budget(model, x, y, norm, peer_attacks):
    """At the budget that breaks about half of the examples, to two figures."""
    eps = float(f"{torch.tensor(st.safety_margin(model, x, y, getattr(st, norm)(0.1)).budget).median():.2g}")
    row = {"budget": f"{norm} {eps}"}
    for name, attack in {"auto": run_auto, **peer_attacks}.items():
        sizes, seconds = time_attack(attack, model, x, y, norm, eps)
        row |= {name: int((sizes > eps * 1.001).sum()), f"{name} s": seconds}
    return row


def compare_margins(model, x, y):
    row = {}
    for name, attack in {"auto": run_safety_margin, "ddn": peers.run_ddn, "fmn": peers.run_fmn}.items():
        sizes, seconds = time_attack(attack, model, x, y)
        row |= {name: float(sizes.median()), f"{name} s": seconds}
    return row | {"one budget s": time_attack(run_auto, model, x, y, "L2", row["auto"])[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cwru", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS | HELD_OUT_NETWORKS, default=list(NETWORKS))
    parser.add_argument("--held-out", action="store_const", dest="networks", const=list(HELD_OUT_NETWORKS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--norm", choices=["Linf", "L2"], default="Linf")
    parser.add_argument("--margins", action="store_true", help="compare median L2 margins with DDN and FMN instead")
    parser.add_argument("--examples", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cache", type=Path, default=Path("build/networks"), help="where trained weights are kept")
    options = parser.parse_args()

    data = load_z_scored_cwru(options.cwru)
    test = data.test.to(options.device)
    peer_attacks = {} if options.margins else {name: PEERS[name] for name in options.peers}
    for attack in (run_auto, *peer_attacks.values()):  # imports are paid for before the clock starts
        attack(NETWORKS["dense"](10).eval().to(options.device), test.x[:2], test.y[:2], "Linf", 1.0)

    rows = []
    for name in options.networks:
        examples = test[test.y < (class_count := get_builder(name, data)[1])]
        examples = examples[torch.linspace(0, len(examples) - 1, options.examples).long()]
        case = load_or_train(name, data, options.cache).to(options.device), examples.x, examples.y
        rows.append(
            {"network": name, "classes": class_count}
            | (compare_margins(*case) if options.margins else compare_budget(*case, options.norm, peer_attacks))
        )
        print(rows[-1], flush=True)
    print(tabulate(rows, "keys", "pipe", floatfmt=".3f" if options.margins else ".1f"))
    for name in peer_attacks:
        print(f"{geometric_mean(row[f'{name} s'] / row['auto s'] for row in rows):.0f} times as fast as {name}")


if __name__ == "__main__":
    main()
