"""Take an lme4 formula apart into its response, fixed terms, offsets and random terms."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from pgmm.structure.reading import MAX_COEFFICIENTS

from .covariances import COVARIANCES
from .parser import MAX_DEPTH, PRECEDENCE, Call, Literal, Name, Node, Unreadable, read_tree

type Term = tuple[Node, ...]  # a product of variables; the intercept is empty

CONSTANTS = {"pi": math.pi, "T": True, "F": False}  # unless a column has the name
BARS = ("|", "||")
TIME = "time of"  # a function that no formula can call, round the time of a series
PENALISED = ("s", "te", "ti", "matern", "ou")  # the functions that make a `TermCall`


@dataclass(frozen=True)
class Bar:
    """``covariance(terms | group)``, where the group is the interaction of its variables."""

    label: str
    terms: tuple[Term, ...]
    group: Term
    covariance: str
    by: Node | None = None

    @property
    def time(self) -> Node | None:
        """The only variable of a structure that runs along times."""
        return self.terms[0][0] if COVARIANCES[self.covariance].has_times else None


@dataclass(frozen=True)
class TermCall:
    """A penalised term, as in ``s(x, z, by=arm, k=20)`` or ``ou(time | group)``."""

    label: str
    function: str
    variables: tuple[Node, ...]
    group: Term
    by: Node | None
    settings: tuple[tuple[str, Node], ...]
    is_first: bool = False  # among its group's random terms, so that it takes the group's name

    @property
    def is_in_mean(self) -> bool:
        """A smooth is part of the mean. A field or a series varies about it, as clusters do."""
        return not self.group and self.function not in ("matern", "ou")

    @property
    def covariates(self) -> tuple[Node, ...]:
        return self.variables if self.by is None else (*self.variables, self.by)


@dataclass(frozen=True)
class Predictor:
    """The right side of a formula."""

    fixed: tuple[Term, ...]
    bars: tuple[Bar, ...]
    offsets: tuple[Node, ...]
    calls: tuple[TermCall, ...] = ()

    def with_series(self, bars: Collection[Bar]) -> "Predictor":
        """With these of its random terms as penalised ones, which may have any number of times."""

        def is_first(bar: Bar) -> bool:
            return bar is next(x for x in self.bars if (x.group, x.by) == (bar.group, bar.by))

        series = (
            TermCall(bar.label, bar.covariance, bar.terms[0], bar.group, bar.by, (), is_first(bar))
            for bar in self.bars
            if bar in bars
        )
        rest = tuple(bar for bar in self.bars if bar not in bars)
        return replace(self, bars=rest, calls=(*self.calls, *series))

    @property
    def groups(self) -> list[Term]:
        """Those of the random terms, and of the penalised terms that have one."""
        groups = [*(bar.group for bar in self.bars), *(call.group for call in self.calls)]
        return list(dict.fromkeys(filter(None, groups)))

    @property
    def is_empty(self) -> bool:
        return not (self.fixed or self.bars or self.offsets or self.calls)

    @property
    def covariates(self) -> list[Node]:
        """The variables in fixed terms, random slopes, offsets and penalised terms."""
        terms = [*self.fixed, *(term for bar in self.bars for term in bar.terms), self.offsets]
        terms += [(bar.by,) for bar in self.bars if bar.by]
        terms += [call.covariates for call in self.calls]
        return list(dict.fromkeys(variable for term in terms for variable in term))


@dataclass(frozen=True)
class Syntax:
    """A response, and the `Predictor` of its "mean", and of any "zero" and "dispersion"."""

    response: Node
    predictors: dict[str, Predictor]

    @property
    def covariates(self) -> list[Node]:
        return list(dict.fromkeys(x for part in self.predictors.values() for x in part.covariates))

    @property
    def groups(self) -> list[Node]:
        """The grouping variables."""
        groups = (group for part in self.predictors.values() for group in part.groups)
        return list(dict.fromkeys(variable for group in groups for variable in group))

    @property
    def names(self) -> list[str]:
        """Every column that the formulas read."""
        return self.columns([self.response, *self.covariates, *self.groups])

    @staticmethod
    def columns(variables: Iterable[Node]) -> list[str]:
        """The columns that these variables read."""
        nodes = (node for variable in variables for node in variable.walk())
        return list(dict.fromkeys(node.name for node in nodes if isinstance(node, Name)))


def function_of(node: Node) -> str | None:
    """The name of the outermost function or operator, if there is one."""
    return node.function if isinstance(node, Call) else None


@lru_cache(maxsize=128)
def parse(
    formula: str,
    columns: tuple[str, ...] = (),
    zero: str | None = None,
    dispersion: str | None = None,
    factors: tuple[str, ...] = (),
) -> Syntax:
    """Split ``response ~ fixed + offset(...) + (terms | group)`` into its parts.

    ``columns`` are those of the data. A dot stands for all of them but the response's, and in
    ``zero`` or ``dispersion`` for the mean's own terms. ``factors`` are the columns that hold
    labels, which tells the group from the slope in ``s(x, g, bs="re")``.
    """
    text = formula
    try:
        left, right = _sides(formula, 2)
        response = _Expander(columns, _Sum()).variable(left)
        used = Syntax.columns([response])
        others = _Sum(tuple((Name(name, name),) for name in columns if name not in used))
        expander = _Expander(columns, others, factors)
        mean = expander.expand(right)
        predictors = {"mean": expander.predictor(mean)}
        same = [term for term in mean.terms if function_of(term[0]) != "offset"]
        expander = _Expander(columns, _Sum(tuple(same), mean.intercept), factors)
        for part, text in (("zero", zero), ("dispersion", dispersion)):  # type: ignore[assignment]
            if text is not None:
                predictors[part] = expander.predictor(expander.expand(*_sides(text, 1)))
    except Unreadable as error:
        raise ValueError(
            f"Cannot read the formula {text!r}: {error}. Write it like 'y ~ x + (1 | group)', "
            "with `backticks` round a column name that has spaces or signs."
        ) from None
    return Syntax(response, predictors)


def _sides(formula: str, count: int) -> tuple[Node, ...]:
    tree = read_tree(formula)
    is_single = sum(function_of(node) == "~" for node in tree.walk()) == 1
    if (
        isinstance(tree, Call)
        and tree.function == "~"
        and len(tree.arguments) == count
        and is_single
    ):
        return tree.arguments
    left = "the response" if count == 2 else "nothing"
    raise Unreadable(f"it needs one '~', with {left} on its left and terms on its right")


@dataclass(frozen=True)
class _Sum:
    """Terms, and what was said of the intercept: ``1``, ``0`` or nothing."""

    terms: tuple[Term, ...] = ()
    intercept: bool | None = None

    def ordered(self) -> tuple[Term, ...]:
        """As in R: the intercept unless it was removed, then main effects, then interactions."""
        terms = tuple(sorted(self.terms, key=len))
        return terms if self.intercept is False else ((), *terms)


class _Expander:
    """The algebra of terms, as R's help page "formula" defines it."""

    def __init__(self, columns: tuple[str, ...], dot: _Sum, factors: tuple[str, ...] = ()) -> None:
        self.columns, self.dot, self.factors = columns, dot, factors

    def expand(self, node: Node) -> _Sum:
        match node:
            case Literal(value=0 | 1):
                return _Sum(intercept=bool(node.value))
            case Literal(value=str()):
                raise Unreadable(f"{node.label} is a text, not a column")
            case Literal():
                raise Unreadable(f"{node.label} is no term: arithmetic belongs inside I(2 * x)")
            case Name(name=".") if "." not in self.columns:
                return self.dot
            case Call(function="(", arguments=(inner,)) if function_of(inner) not in BARS:
                return self.expand(inner)
            case Call(function="|" | "||"):
                raise Unreadable(f"in {node.label!r}, each random term needs brackets of its own")
            case Call(function="+" | "-"):
                return self.add(node)
            case Call(function="^", arguments=(base, power)):
                return self.power(node, self.expand(base), power)
            case Call(function="*" | "/" | ":" | "%in%"):
                return self.multiply(node)
        return _Sum(((node if _is_bar(node) else self.variable(node),),))

    def add(self, node: Node) -> _Sum:
        signed = []  # gathered in a loop, as a sum may have hundreds of terms
        while isinstance(node, Call) and node.function in ("+", "-"):
            signed.append((node.function, node.arguments[-1]))
            if len(node.arguments) == 1:
                break
            node = node.arguments[0]
        else:
            signed.append(("+", node))
        terms: dict[frozenset[Node], Term] = {}
        intercept = None
        for sign, operand in reversed(signed):
            part = self.expand(operand)
            if part.intercept is not None:
                intercept = part.intercept == (sign == "+")
            for term in part.terms:
                if sign == "+":
                    terms.setdefault(frozenset(term), term)
                else:
                    terms.pop(frozenset(term), None)
        return _Sum(tuple(terms.values()), intercept)

    def multiply(self, node: Call) -> _Sum:
        if _depth(node) > MAX_DEPTH:
            raise Unreadable(f"{node.label[:40]!r}... is a product of too many variables")
        left, right = map(self.expand, node.arguments)
        if not (left.terms and right.terms):
            raise Unreadable(f"{node.label!r} needs a variable on each side of {node.function!r}")
        if node.function == "/":
            terms = (*left.terms, *_products(node, [sum(left.terms, ())], right.terms))
        elif node.function == "%in%":
            terms = _products(node, left.terms, [sum(right.terms, ())])
        else:
            terms = _products(node, left.terms, right.terms)
            terms = (*left.terms, *right.terms, *terms) if node.function == "*" else terms
        intercept = left.intercept if right.intercept is None else right.intercept
        return _Sum(_distinct(node, terms), intercept)

    def power(self, node: Call, base: _Sum, power: Node) -> _Sum:
        order = power.value if isinstance(power, Literal) else None
        if not isinstance(order, float) or order < 1 or not order.is_integer():
            raise Unreadable(f"the power in {node.label!r} must be a whole number, or inside I()")
        terms = base.terms
        for _ in range(min(int(order), len(terms)) - 1):
            terms = _products(node, terms, base.terms)
        return _Sum(terms, base.intercept)

    def variable(self, node: Node) -> Node:
        """A column or a function of columns, with the names that are no columns resolved."""
        if _depth(node) > MAX_DEPTH:
            raise Unreadable(f"{node.label[:40]!r}... is too long. Compute it as a column")
        if function_of(node) in PRECEDENCE:
            hidden = [x for x in node.walk() if _is_bar(x)]
            if hidden:
                raise Unreadable(f"the comparison beside {hidden[0].label!r} needs brackets")
        return self.resolve(node) if isinstance(node, Call) else node

    def resolve(self, node: Node) -> Node:
        if isinstance(node, Name) and node.name in CONSTANTS and node.name not in self.columns:
            return Literal(node.label, CONSTANTS[node.name])
        if not isinstance(node, Call):
            return node
        arguments = list(node.arguments)
        options = dict(node.options)
        if len(options) < len(node.options):
            raise Unreadable(f"{node.label!r} names an argument twice")
        if node.function == "C":  # C(f, contr.sum) names a contrast, and not a column
            arguments[1:2] = map(_quoted, arguments[1:2])
            options = {key: _quoted(x) if key == "contr" else x for key, x in options.items()}
        return replace(
            node,
            arguments=tuple(map(self.resolve, arguments)),
            options=tuple((key, self.resolve(value)) for key, value in options.items()),
        )

    def predictor(self, whole: _Sum) -> Predictor:
        fixed, bars, offsets, calls = [], list[Bar](), [], []
        for term in whole.ordered():
            special = [x for x in term if _is_special(x)]
            if not special:
                fixed.append(term)
            elif len(term) > 1:
                advice = ", but it takes by=" if function_of(special[0]) in PENALISED else ""
                raise Unreadable(f"{special[0].label!r} cannot be part of an interaction{advice}")
            elif function_of(special[0]) in PENALISED:
                call = self.term_call(special[0])
                is_first = all((bar.group, bar.by) != (call.group, call.by) for bar in bars)
                calls.append(replace(call, is_first=is_first and call.function == "ou"))
            elif _is_bar(special[0]):
                bars += self.bars(special[0])
            else:
                offsets += special
        return Predictor(tuple(fixed), tuple(bars), tuple(offsets), tuple(calls))

    def term_call(self, node: Node) -> TermCall:
        assert isinstance(node, Call)
        variables, settings = node.arguments, dict(node.options)
        group: Term = ()
        if len(variables) == 1 and isinstance(bar := variables[0], Call) and bar.function == "|":
            left, right = map(self.expand, bar.arguments)
            if len(right.terms) != 1:
                raise Unreadable(f"{node.label!r} needs one group after its bar")
            variables, group = sum(left.terms, ()), right.terms[0]
        elif isinstance(bs := settings.get("bs"), Literal) and bs.value in ("re", "fs"):
            group = tuple(x for x in variables if self.is_factor(x))
            if not group and (bs.value == "fs" or len(variables) == 1):
                group = variables[-1:]
            variables = tuple(x for x in variables if x not in group)
        by = settings.pop("by", None)
        for variable in (*variables, *group, *([by] if by else [])):
            if not Syntax.columns([variable]):
                raise Unreadable(
                    f"in {node.label!r}, {variable.label} is no column. A setting needs its name, "
                    "as in k=20"
                )
            if _is_special(variable):
                raise Unreadable(f"{variable.label!r} cannot be inside {node.label!r}")
        if node.function == "ou":
            variables = tuple(map(time_of, variables))
            by = _as_factor(by)
        return TermCall(node.label, node.function, variables, group, by, tuple(settings.items()))

    def is_factor(self, node: Node) -> bool:
        if isinstance(node, Name):
            return node.name in self.factors
        return function_of(node) in ("factor", "as.factor", "ordered", "interaction", "relevel")

    def bars(self, node: Node) -> list[Bar]:
        assert isinstance(node, Call)
        inner, *rest = node.arguments or [node]
        options = dict(node.options)
        by = options.pop("by", None)
        if rest or options or not isinstance(inner, Call) or inner.function not in BARS:
            raise Unreadable(
                f"{node.label!r} must hold one random term, as in us(0 + time | g) or "
                "us(0 + time | g, by = arm)"
            )
        if node.function != "(" and inner.function == "||":
            raise Unreadable(f"{node.label!r} has its own covariance, so it takes a single bar")
        covariance = {"|": "us", "||": "diag"}[inner.function]
        effects, groups = map(self.expand, inner.arguments)
        if not effects.ordered() or not groups.terms:
            raise Unreadable(f"{node.label!r} needs an effect before its bar and a group after it")
        for variable in sum((*effects.terms, *groups.terms), (by,) if by else ()):
            if _is_special(variable):
                raise Unreadable(f"{variable.label!r} cannot be inside a random term")
        covariance = covariance if node.function == "(" else node.function
        terms = effects.ordered()
        if COVARIANCES[covariance].has_times:
            if len(terms) > 1 or len(terms[0]) != 1:
                time = effects.terms[0][0].label if effects.terms else "time"
                raise Unreadable(
                    f"{node.label!r} needs one factor for the times and no intercept, as in "
                    f"{covariance}(0 + {time} | {inner.arguments[1].label})"
                )
            terms = ((time_of(terms[0][0]),),)
        groupings = sorted(groups.terms, key=len)
        return [Bar(node.label, terms, group, covariance, _as_factor(by)) for group in groupings]


def _as_factor(by: Node | None) -> Node | None:
    """A ``by=`` whose numbers are labels too."""
    return by and Call(by.label, "factor", (by,))


def time_of(variable: Node) -> Node:
    """The variable as the time of a series, which is a number whatever its labels are."""
    return Call(variable.label, TIME, (variable,))


def _is_bar(node: Node) -> bool:
    if not isinstance(node, Call):
        return False
    is_bracketed = node.function == "(" and function_of(node.arguments[0]) in BARS
    return is_bracketed or node.function in COVARIANCES


def _is_special(node: Node) -> bool:
    """Whether it is a whole term that is not a fixed one."""
    return _is_bar(node) or function_of(node) in ("offset", *PENALISED)


def _quoted(node: Node) -> Node:
    if isinstance(node, Call) and node.function.startswith("contr.") and len(node.arguments) < 2:
        return node if node.options else Literal(node.label, node.function)  # contr.sum(3)
    return Literal(node.label, node.name) if isinstance(node, Name) else node


def _depth(node: Node) -> int:
    """How many operators follow one another at most, found without recursion."""
    depth, level = 0, [node]
    while calls := [x for x in level if isinstance(x, Call)]:
        level = [x for call in calls for x in (*call.arguments, *dict(call.options).values())]
        depth += 1
    return depth


def _products(node: Node, left: Iterable[Term], right: Iterable[Term]) -> tuple[Term, ...]:
    return _distinct(node, (tuple(dict.fromkeys(a + b)) for a in left for b in right))


def _distinct(node: Node, terms: Iterable[Term]) -> tuple[Term, ...]:
    """Each term once. It stops as soon as there are too many, before they fill the memory."""
    found: dict[frozenset[Node], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
        if len(found) > MAX_COEFFICIENTS:
            raise Unreadable(
                f"{node.label!r} has more than {MAX_COEFFICIENTS} terms, which is the limit on "
                "coefficients, so it needs fewer variables or a lower order of interaction"
            )
    return tuple(found.values())
