"""Run from the repository's root. Exits 1 if a target is missed."""

import argparse
import sys

from benchmarks.scale import api, hold, log, matching, prices, producer, ssh, status, workers

PARTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (hold, ssh, matching, producer, status, log, prices, workers, api)
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    for name, module in PARTS.items():
        part = parts.add_parser(name, help=module.__doc__.partition("\n")[0])
        for option, default in module.SIZES.items():
            part.add_argument(f"--{option}", type=type(default), default=default)
    sizes = vars(parser.parse_args())
    missed = False
    for figure in PARTS[sizes.pop("part")].run(**sizes):
        print(figure, flush=True)
        missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
