"""Writes the table that keeps a release's records fresh: `python tools/released_fingerprints.py CHECKOUT`.

For each reference and adapter in that checkout, it pairs the fingerprint that today's algorithm gives its source with
the one that the checkout's own code gives it. Run it again whenever the algorithm changes.
"""

import argparse
import importlib
import json
import sys
from collections import defaultdict
from pathlib import Path

EVIDENCE = Path(__file__).resolve().parents[1] / "core/popcorn/evidence"


def pairs(checkout: Path) -> dict[str, dict[str, str]]:
    portions = [checkout / "core", checkout / "kernels", *sorted(checkout.glob("backends/*/"))]
    if not (checkout / "core/popcorn/evidence/live_fingerprint.py").is_file():
        raise SystemExit(f"{checkout} is not a checkout of release 0.1.0")
    others = [entry for entry in sys.path if not Path(entry, "popcorn").is_dir()]
    sys.path[:], sys.dont_write_bytecode = [*map(str, portions), *others], True
    # Only what the release lacks comes from this checkout.
    importlib.import_module("popcorn").__path__.append(str(EVIDENCE.parent))
    importlib.import_module("popcorn.evidence").__path__.append(str(EVIDENCE))
    from popcorn import KERNELS
    from popcorn.evidence.fingerprints.live import LiveFingerprint, declaration
    from popcorn.evidence.fingerprints.released import ANY_OP
    from popcorn.evidence.fingerprints.static import adapter_fingerprint

    table: dict[str, dict[str, str]] = defaultdict(dict)
    for op in KERNELS.values():
        subject = vars(op)["subject"]
        for name, impl in subject.implementations.items():
            if impl.manifest is None:
                today, then = LiveFingerprint(*declaration(op.spec)).value, subject.reference_fingerprint
            else:
                splits = impl._splits.replace(":", ".") if impl.has_split else None
                today = adapter_fingerprint(f"{impl._module}.{impl._attribute}", splits, op.name).value
                then = impl.fingerprint
            table[name][ANY_OP if impl.compiles_reference else op.name] = f"{today} {then}"
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--out", type=Path, default=EVIDENCE / "fingerprints/released/table.json")
    args = parser.parse_args()
    args.out.write_text(json.dumps(pairs(args.checkout.resolve()), indent=1, sort_keys=True) + "\n")
