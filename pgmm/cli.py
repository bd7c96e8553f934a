"""The command line. Nothing heavy is imported until the arguments have been read."""

from __future__ import annotations

import argparse
import io
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pgmm

if TYPE_CHECKING:
    import pymc as pm

    from pgmm.integrators.base import Method

FAMILIES = (
    *("gaussian", "bernoulli", "binomial", "betabinomial", "poisson", "nb1", "nb2", "zip"),
    *("truncated_poisson", "truncated_nb2", "hurdle_poisson", "hurdle_nb2", "hurdle_gamma"),
    *("gamma", "beta", "lognormal", "student", "weibull", "ordinal", "categorical"),
    *("tweedie", "ordered_beta"),
)
DDFS = (
    *("small-sample", "kenward-roger", "kenward-roger-observed", "satterthwaite"),
    *("between-within", "asymptotic"),
)
RULES = ("midpoint", "trapezoid", "simpson", "legendre")
FAILURE, USAGE, NO_MAXIMUM, INTERRUPTED = 1, 2, 3, 130
_SPELLING = (
    "a method's name, such as laplace; aghq:N or ghq:N for N nodes; or a classical rule with its "
    f"count: {', '.join(f'{rule}:N' for rule in RULES)}"
)
_COVARIANCES = {
    "covariance": "a square matrix, with the labels in its header",
    "pedigree": "a table of individuals and their two parents",
    "tree": "a phylogeny in Newick text",
    "neighbours": "a table of the pairs of areas that touch",
}
_EXAMPLE = 'example: pgmm {} toenail.csv "severe ~ time + (1 | patient)" --family bernoulli'

type Choice = Callable[[], Method]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(USAGE, f"pgmm: {_line(message)} (see {self.prog} --help)\n")


def _line(text: object) -> str:
    return " ".join(str(text).split())


def _choice(text: str) -> Choice:
    """From a name and a count: ``aghq:9``, or as a table prints it, ``AGHQ(nodes=9)``."""
    from pgmm.integrators.choice import every_method

    found = re.fullmatch(r"([a-z]+)(?:\(\)|:(\d+)|\((?:nodes=)?(\d+)\))?", text.strip().lower())
    name, number = (found[1], found[2] or found[3]) if found else ("", None)
    methods: dict[str, Any] = {type(method).__name__.lower(): method for method in every_method()}
    if name in methods and not number:
        return lambda: methods[name]
    if number and hasattr(methods.get(name), "nodes"):
        return lambda: replace(methods[name], nodes=int(number))
    if number and name in RULES:
        return lambda: pgmm.Quadrature(getattr(pgmm.quadrature, name)(int(number)))
    raise argparse.ArgumentTypeError(
        f"{text!r} is no method. Give {_SPELLING}. The names are {', '.join(methods)}"
    )


def _choices(text: str) -> list[Choice]:
    return list(map(_choice, text.split(",")))


def _family(text: str) -> str:
    """Our own names need no wait for PyMC to load."""
    if text not in FAMILIES:
        try:
            pgmm.models.families.choose_family(text, None)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _text(argument: str) -> str:
    """Under an ASCII locale, Python hands over an accented letter as its undecoded bytes."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def _group_and_file(argument: str) -> tuple[str, Path]:
    group, _, path = argument.partition("=")
    if not (group and path):
        raise argparse.ArgumentTypeError(f"{argument!r} must be GROUP=FILE, as in animal=herd.csv")
    return _text(group), Path(path).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pgmm", description="Fit a mixed model, or compare ways to fit it.")
    commands = parser.add_subparsers(dest="command", required=True)
    purposes = {"fit": "maximise the likelihood", "compare": "set methods against a reference"}
    fit, compare = (
        commands.add_parser(name, help=text, description=text, epilog=_EXAMPLE.format(name))
        for name, text in purposes.items()
    )
    for command in (fit, compare):
        add = command.add_argument
        add("data", metavar="DATA.csv", type=Path, help="a table with a header")
        add("formula", metavar="FORMULA", type=_text, help="in lme4's notation, within quotes")
        add(
            "--family",
            required=True,
            metavar="F",
            type=_family,
            help=f"{', '.join(FAMILIES)}; or R's name for one",
        )
        add("--link", help="such as probit or cloglog (default: the family's usual one)")
        add("--zero", metavar="FORMULA", type=_text, help='of the chance of a zero, such as "~ 1"')
        add("--dispersion", metavar="FORMULA", type=_text, help="of the family's own parameter")
        add("--weights", metavar="COLUMN", type=_text, help="the column of the rows' weights")
        add("--weights-are", choices=("frequency", "precision"), help="for a continuous response")
        add("--variances", metavar="COLUMN", type=_text, help="the rows' known residual variances")
        for kind, what in _COVARIANCES.items():
            each: dict[str, Any] = {"type": _group_and_file, "action": "append", "default": []}
            add(f"--{kind}", metavar="GROUP=FILE", help=f"a group's covariance: {what}", **each)
        add("--out", metavar="DIR", type=Path, help="write the saved result and a report there")
        add("--quiet", action="store_true", help="show no progress bars")
    fit.add_argument("--method", metavar="M", type=_choice, help=f"{_SPELLING} (default: exact)")
    reml = "restricted estimates, or none and z tests (default: for a linear Gaussian model)"
    fit.add_argument("--reml", action=argparse.BooleanOptionalAction, help=reml)
    add = fit.add_argument
    add("--ddf", metavar="RULE", choices=DDFS, help=f"the errors and df: {', '.join(DDFS)}")
    add("--robust", action="store_true", help="cluster-robust errors, in every table")
    term = 'such as arm, "arm:dose", or "arm | visit" for arm within each visit. Repeat it for more'
    many: dict[str, Any] = {"metavar": "TERM", "type": _text, "action": "append"}
    add("--means", **many, help=f"the marginal means of a term, {term}")
    add("--contrasts", **many, help="the differences between all pairs of those means")
    add = compare.add_argument
    several = "Repeat it, or use commas (default: aghq,laplace,gva,advi)"
    add("--method", metavar="M", type=_choices, action="extend", help=f"{_SPELLING}. {several}")
    add("--reference", metavar="M", type=_choice, help="default: nuts for posteriors, else aghq")
    levels = ("conditional", "fit", "posterior")
    add("--level", choices=levels, default="posterior", help="default: posterior")
    add("--draws", metavar="N", type=int, default=1000, help="in each of 4 chains (default: 1000)")
    add("--seed", metavar="N", type=int, help="makes the draws repeatable")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        return _run(options)
    except KeyboardInterrupt:
        cause, status = "Interrupted.", INTERRUPTED
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        status = FAILURE
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        status = FAILURE
    print(f"pgmm: {_line(cause)}", file=sys.stderr)
    return status


def _run(options: argparse.Namespace) -> int:
    options.data.stat()  # A wrong path need not wait for PyMC to load.
    with warnings.catch_warnings(record=True) as caught:
        parts = {name: getattr(options, name) for name in ("zero", "dispersion", "weights")}
        numbers = {"weights": options.weights or options.variances}
        data = pgmm.models.read(options.data, options.formula, **parts | numbers)
        model = pgmm.models.glmm(
            options.formula,
            data,
            options.family,
            options.link,
            weights_are=options.weights_are,
            covariance=_covariances(options),
            variances=options.variances,
            **parts,
        )
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
        result = _answer(model, options)
        tables = _tables(result, options) if isinstance(result, pgmm.Fit) else []
    text = str(result)
    remarks = [str(warning.message) for warning in caught]
    unsaid = [_line(r) for r in remarks if not all(_line(x) in _line(text) for x in r.splitlines())]
    print("\n".join([text, *dict.fromkeys(unsaid)]), flush=True)
    for table in tables:
        print(f"\n{table}", flush=True)
    if options.out:
        _write(result, options)
    if isinstance(result, pgmm.Fit) and result.status in ("diverged", "failed"):
        print(f"pgmm: No maximum was found. {_line(' '.join(result.messages))}", file=sys.stderr)
        return NO_MAXIMUM
    return 0


def _covariances(options: argparse.Namespace) -> dict[str, Any]:
    from pgmm.models.files.covariances import READERS

    found = {}
    for kind in _COVARIANCES:
        for group, path in getattr(options, kind):
            if group in found:
                raise ValueError(f"The group {group!r} has two covariances. Give it one.")
            found[group] = READERS[kind](path)
    return found


def _answer(model: pm.Model, options: argparse.Namespace) -> pgmm.Fit | pgmm.Comparison:
    shown = sys.stdout.isatty() and not options.quiet
    if options.command == "fit":
        method = options.method and options.method()
        return pgmm.fit(
            model,
            method,
            reml=options.reml,
            ddf=options.ddf,
            robust=options.robust,
            progressbar=shown,
        )
    return pgmm.compare(
        model,
        options.method and [choice() for choice in options.method],
        reference=options.reference and options.reference(),
        level=options.level,
        draws=options.draws,
        anatomy=bool(options.out),
        random_seed=options.seed,
        progressbar=shown,
    )


def _tables(fit: pgmm.Fit, options: argparse.Namespace) -> list[str]:
    """The tests of the terms, and any means and contrasts."""
    from pgmm.inference.fitted.means.named import named_tables
    from pgmm.results.summary import table_text, term_text

    tests = [term_text(x) for x in [fit.anova()] if x["p"].notna().any()]
    return [*tests, *(table_text(*x) for x in named_tables(fit, options.means, options.contrasts))]


def _write(result: pgmm.Fit | pgmm.Comparison, options: argparse.Namespace) -> None:
    """The saved result and the report, under the first name that neither file has yet."""
    folder, stem = options.out, "fit" if options.command == "fit" else "comparison"
    stems = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
    pairs = ((folder / f"{name}.nc", folder / f"{name}.html") for name in stems)
    saved, page = next(pair for pair in pairs if not any(path.exists() for path in pair))
    result.save(saved)
    pgmm.plots.report(
        result, page, **{key: vars(options).get(key) for key in ("means", "contrasts")}
    )
    print(f"\nWrote {saved} and {page}" + ", and kept the earlier files" * (saved.stem != stem))
