"""Run the benchmarks, each in a process of its own and on one thread, and rewrite their tables.

python benchmarks/run.py [SECTION ...] [--write PAGE] [--rscript PATH] [--published FOLDER]

Without an Rscript, R's columns are left out. Without the folder, so are the published models.
"""

import argparse
import re
from pathlib import Path

from peers import python


def commands(rscript, published):
    """By section, the script and its arguments."""
    with_r = ["--rscript", rscript] if rscript else []
    with_folder = ["--folder", published] if published else []
    own = ("large", "public", "threads", "scale", "waiting", "floor")
    sections = {name: ["peers.py", name] for name in own}
    if published:
        sections["published"] = ["published.py", published, "--all", "--cold", "--brief", *with_r]
    return sections | {
        "gaussian": ["gaussian.py", "--seed", "27", *with_folder, *with_r],
        "crossed": ["crossed.py", "--all", "--seed", "27", *with_r],
        "fields": ["fields.py"],
        "families": ["families.py", "--rows", "100000", *with_r],
        "terms": ["terms.py"],
        "bands": ["smooths.py", "coverage"],
        "cliffs": ["cliffs.py", "named", "--seed", "7"],
        "random": ["cliffs.py", "sweep"],
        "levels": ["levels.py"],
        "many": ["many.py", "peers", "memory"],
        "errors": ["errors.py"],
        "tables": ["tables.py", "speed"],
        "size": ["size.py", "default", "--full"],
        "others": ["size.py", "others", "--full"],
        "genes": ["many.py", "size", "--full"],
        "posterior": ["posterior.py", "--seed", "3"],
        "calibration": ["posterior.py", "refits", "calibration", "--sets", "150", "--seed", "4"],
        "reading": ["reading.py"],
        "wide": ["wide.py"],
        "corners": ["corners.py"],
        "sweep": ["sweep.py"],
        "peaks": ["highest_peak.py"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="by default, all")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    parser.add_argument("--rscript", default="", help="with lmerTest, glmmTMB, ordinal, mgcv, mmrm")
    parser.add_argument("--published", type=Path, help="the folder that published.py reads")
    options = parser.parse_args()
    known = commands(options.rscript, options.published and str(options.published.resolve()))
    for name in options.sections or known:
        text = python(*known[name], RSCRIPT=options.rscript)
        print(f"{name}\n\n{text}", flush=True)
        if options.write:
            marked = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
            page = options.write.read_text()
            options.write.write_text(marked.sub(lambda m, text=text: m[1] + text + m[2], page))


if __name__ == "__main__":
    main()
