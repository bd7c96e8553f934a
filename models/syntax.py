"""Take an lme4 formula apart.

formulaic expands ``*``, ``:``, ``/`` and ``^``, but it sees only placeholders: it would run the
text of a term as Python, and it knows neither bars nor R's names.
"""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from formulaic import Formula
from formulaic.errors import FormulaicError

type Terms = tuple[tuple[str, ...], ...]  # each a product of keys; the intercept is empty

WORD = re.compile(
    r"""`(?P<quoted>[^`]+)` | (?P<text>"[^"]*"|'[^']*')
    | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) | (?P<name>[\w.\u0300-\u036f]+)""",
    re.VERBOSE,
)
R_OPERATORS = str.maketrans({"^": "**", "&": " and ", "|": " or "})
R_CONSTANTS = {"TRUE": True, "FALSE": False, "True": True, "False": False}


@dataclass(frozen=True)
class Variable:
    """A column, or a function of columns."""

    label: str
    tree: ast.expr

    @property
    def function(self) -> str | None:
        """The name of the outermost function, if there is one."""
        return ast.unparse(self.tree.func) if isinstance(self.tree, ast.Call) else None

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        nodes = list(ast.walk(self.tree))
        functions = [node.func for node in nodes if isinstance(node, ast.Call)]
        return [n.id for n in nodes if isinstance(n, ast.Name) and n not in functions]


@dataclass(frozen=True)
class Bar:
    """``(terms | group)``, where the group is the interaction of its variables."""

    terms: Terms
    group: tuple[str, ...]
    correlated: bool


@dataclass(frozen=True)
class Syntax:
    """The parts of a formula. Terms, groups and offsets are written in keys of `variables`."""

    response: Variable
    fixed: Terms
    bars: tuple[Bar, ...]
    offsets: tuple[str, ...]
    variables: dict[str, Variable]

    @property
    def covariates(self) -> list[str]:
        """The keys of the variables in fixed terms, random slopes and offsets."""
        terms = [*self.fixed, *(term for bar in self.bars for term in bar.terms)]
        return list(dict.fromkeys([*(k for term in terms for k in term), *self.offsets]))

    @property
    def groups(self) -> list[str]:
        """The keys of the grouping variables."""
        return list(dict.fromkeys(key for bar in self.bars for key in bar.group))

    @property
    def names(self) -> list[str]:
        """Every column that the formula reads."""
        right = self.columns([*self.covariates, *self.groups])
        return list(dict.fromkeys([*self.response.columns, *right]))

    def columns(self, of: Iterable[str]) -> list[str]:
        """The columns that the variables with these keys read."""
        return list(dict.fromkeys(name for key in of for name in self.variables[key].columns))


@lru_cache(maxsize=128)
def parse(formula: str) -> Syntax:
    """Split ``response ~ fixed + offset(...) + (terms | group)`` into its parts."""
    try:
        return _parse(formula)
    except (SyntaxError, FormulaicError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "an operator is out of place"
        raise ValueError(
            f"Cannot read the formula {formula!r}: {cause}. Write it like 'y ~ x + (1 | group)', "
            "with `backticks` round a column name that has spaces or signs."
        ) from None


def _parse(formula: str) -> Syntax:
    words: dict[str, re.Match[str]] = {}
    variables: dict[str, Variable] = {}
    bars: dict[str, list[Bar]] = {}

    def hide(word: re.Match[str]) -> str:
        if word["number"]:
            return word[0]
        words[key := f"_{len(words)}_"] = word
        return key

    def name(text: str) -> str:
        variable = _variable(text, words)
        for key, known in variables.items():
            if ast.dump(known.tree) == ast.dump(variable.tree):
                return key
        variables[key := f"v{len(variables)}"] = variable
        return key

    def simplify(text: str) -> str:
        """Put a key in the place of each variable and each bar."""
        start = re.search(r"(_\d+_)(\s*\()?|\(", text)
        if start is None:
            return text
        end = _closing(text, start.end()) if start[0].endswith("(") else start.end()
        if start[1]:
            part = name(text[start.start() : end])
        elif "|" in (part := simplify(text[start.end() : end - 1])):
            bars[key := f"b{len(bars)}"] = _bars(part)
            part = key
        else:
            part = f"({part})"
        return f"{text[: start.start()]} {part} {simplify(text[end:])}"

    sides = " ".join(WORD.sub(hide, formula).split()).split("~")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise SyntaxError("it needs one '~', with the response on its left and terms on its right")
    fixed, random, offsets = [], [], []
    for term in _expand(simplify(sides[1])):
        special = [k for k in term if k in bars or variables[k].function == "offset"]
        if not special:
            fixed.append(term)
        elif len(term) > 1:
            raise SyntaxError("an offset or a random term cannot be part of an interaction")
        elif special[0] in bars:
            random += bars[special[0]]
        else:
            offsets += special
    for key in (key for bar in random for term in bar.terms for key in term):
        if variables[key].function == "offset":
            raise SyntaxError("an offset cannot be inside a random term")
    response = _variable(sides[0].strip(), words)
    return Syntax(response, tuple(fixed), tuple(random), tuple(offsets), variables)


def _closing(text: str, start: int) -> int:
    """The position after the bracket that closes the one before `start`."""
    depth = 1
    for position in range(start, len(text)):
        depth += (text[position] == "(") - (text[position] == ")")
        if depth == 0:
            return position + 1
    raise SyntaxError("a bracket is not closed")


def _expand(text: str) -> Terms:
    if "|" in text:
        raise SyntaxError("each random term needs brackets of its own")
    if stray := re.search(r"[^\svb\d+\-*/:^()]", text):
        raise SyntaxError(f"{stray[0]!r} is out of place")
    if re.search(r"(?<![\w^])(?!0\b|1\b)\d", text.replace(" ", "").replace("**", "^")):
        raise SyntaxError("arithmetic belongs inside I(), as in I(2 * x)")
    return tuple(tuple(re.findall(r"[vb]\d+", str(term))) for term in Formula(text))


def _bars(text: str) -> list[Bar]:
    terms, bar, groups = text.partition("||" if "||" in text else "|")
    if "b" in text:
        raise SyntaxError("one random term is inside another")
    found = [group for group in _expand(groups) if group]
    if not found or not terms.strip() or not _expand(terms):
        raise SyntaxError("a random term needs an effect before its bar and a group after it")
    return [Bar(_expand(terms), group, correlated=bar == "|") for group in found]


def _variable(text: str, words: dict[str, re.Match[str]]) -> Variable:
    def spelled(key: str) -> str:
        return words[key]["quoted"] or words[key][0]

    class Restore(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id not in words:
                raise SyntaxError("two names have no operator between them")
            word = words[node.id]
            if word["text"]:
                return ast.Constant(word[0][1:-1])
            if word[0] in R_CONSTANTS:
                return ast.Constant(R_CONSTANTS[word[0]])
            return ast.Name(spelled(node.id))

        def visit_keyword(self, node: ast.keyword) -> ast.keyword:
            return ast.keyword(node.arg and spelled(node.arg), self.visit(node.value))

    tree = ast.parse(text.translate(R_OPERATORS), mode="eval").body
    return Variable(re.sub(r"_\d+_", lambda key: spelled(key[0]), text), Restore().visit(tree))
