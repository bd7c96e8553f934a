"""The time of each model in tests/conformance, from its formula to its table.

Record them with ``--save FILE``, and compare another commit's with ``--against FILE``.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from common import one_thread, table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "conformance"))


def milliseconds(case, repeats):
    """The least processor time, after a first fit that compiles."""
    times = []
    for _ in range(repeats + 1):
        began = time.process_time()
        case.fit().summary()
        times.append(1000 * (time.process_time() - began))
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of the cases; by default all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--against", type=Path)
    options = parser.parse_args()
    one_thread()
    from cases import CASES

    times = {name: milliseconds(CASES[name], options.repeats) for name in options.names or CASES}
    earlier = json.loads(options.against.read_text()) if options.against else {}
    rows = [(name, x, x / earlier[name] if name in earlier else "") for name, x in times.items()]
    table(["Case", "Milliseconds", "Ratio to the earlier time"], rows)
    if options.save:
        options.save.write_text(json.dumps(times, indent=1))


if __name__ == "__main__":
    main()
