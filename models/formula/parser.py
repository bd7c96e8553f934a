"""Read the text of a formula into a tree, with R's precedence. It is never run as Python."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

TOKEN = re.compile(
    r"""`(?P<quoted>[^`]+)` | (?P<text>"[^"]*"|'[^']*')
    | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)L?(?![\w.])
    | (?P<name>[\w.\u0300-\u036f]+(?:::[\w.]+)?)
    | (?P<sign>%[^%\s]*%|\*\*|\|\||[<>=!]=|\S)""",
    re.VERBOSE,
)
# From the loosest to the tightest, as on R's help page "Syntax".
_ORDER = ("~", "| ||", "&", "not", "== != < <= > >=", "+ -", "* /", "%% %/% %in%", ":", "sign", "^")
PRECEDENCE = {sign: rank for rank, signs in enumerate(_ORDER) for sign in signs.split()}
MAX_DEPTH = 100  # of brackets and signs within one another; Python's stack allows about 300


class Unreadable(ValueError):
    """Holds a clause that names the part of a formula which was not understood."""


@dataclass(frozen=True)
class Node:
    """A part of a formula. Two are equal whatever their spacing, which only `label` keeps."""

    label: str = field(compare=False)

    def walk(self) -> Iterator["Node"]:
        """This part and all within it, from left to right."""
        pending: list[Node] = [self]
        while pending:
            yield (node := pending.pop())
            if isinstance(node, Call):
                pending += reversed([*node.arguments, *(value for _, value in node.options)])


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Literal(Node):
    value: float | str | bool


@dataclass(frozen=True)
class Call(Node):
    """A function, an operator such as ``+``, or brackets, whose function is ``(``."""

    function: str
    arguments: tuple[Node, ...]
    options: tuple[tuple[str, Node], ...] = ()


def read_tree(text: str) -> Node:
    reader = _Reader(text)
    tree = reader.expression()
    if reader.position < len(reader.tokens):
        raise reader.unexpected()
    return tree


class _Reader:
    """Precedence climbing."""

    def __init__(self, text: str) -> None:
        self.tokens = list(TOKEN.finditer(text))
        self.position = self.depth = 0
        self.spellings = []
        for before, token in zip([None, *self.tokens], self.tokens, strict=False):
            has_gap = before is not None and before.end() < token.start()
            self.spellings.append((" " if has_gap else "") + (token["quoted"] or token[0]))

    def sign(self, ahead: int = 0) -> str | None:
        """The next token, if it is an operator or punctuation."""
        at = self.position + ahead
        sign = self.tokens[at]["sign"] if at < len(self.tokens) else None
        return "^" if sign == "**" else sign

    def take(self, sign: str) -> bool:
        found = self.sign() == sign
        self.position += found
        return found

    def label(self, start: int) -> str:
        return "".join(self.spellings[start : self.position]).strip()

    def unexpected(self) -> Unreadable:
        if self.position >= len(self.tokens):
            last = f"after {self.tokens[-1][0]!r}" if self.tokens else "in it"
            return Unreadable(f"something is missing {last}")
        token = self.tokens[self.position]
        if token["sign"]:
            return Unreadable(f"{token[0]!r} is out of place")
        return Unreadable(f"{token[0]!r} has no operator before it")

    def expression(self, loosest: int = 0) -> Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise Unreadable(f"it has more than {MAX_DEPTH} brackets or signs within one another")
        start, left = self.position, self.operand()
        while (sign := self.sign()) in PRECEDENCE and PRECEDENCE[sign] >= loosest:
            self.position += 1
            right = self.expression(PRECEDENCE[sign] + (sign != "^"))  # a^b^c is a^(b^c)
            left = Call(self.label(start), sign, (left, right))
        self.depth -= 1
        return left

    def operand(self) -> Node:
        start, sign = self.position, self.sign()
        if start == len(self.tokens) or sign not in (None, "(", "+", "-", "!", "~"):
            raise self.unexpected()
        token = self.tokens[start]
        self.position += 1
        if sign == "(":
            inner = self.expression()
            self.close()
            return Call(self.label(start), "(", (inner,))
        if sign:
            inner = self.expression(PRECEDENCE[{"!": "not", "~": "|"}.get(sign, "sign")])
            return Call(self.label(start), sign, (inner,))
        if token["text"]:
            return Literal(token[0], token[0][1:-1])
        if token["number"]:
            return Literal(token[0], float(token["number"]))
        if token["name"] and self.take("("):
            return self.call(start, token["name"].split("::")[-1])  # as in splines::ns(x, 3)
        if token["name"] in ("TRUE", "FALSE", "True", "False"):
            return Literal(token[0], token[0][0] == "T")
        return Name(self.label(start), token["quoted"] or token["name"])

    def call(self, start: int, function: str) -> Call:
        arguments, options = [], []
        while self.sign() != ")":
            if self.sign(1) == "=" and (option := self.tokens[self.position]["name"]):
                self.position += 2
                options.append((option, self.expression()))
            else:
                arguments.append(self.expression())
            if not self.take(","):
                break
        self.close()
        return Call(self.label(start), function, tuple(arguments), tuple(options))

    def close(self) -> None:
        if self.position == len(self.tokens):
            raise Unreadable("a bracket is not closed")
        if not self.take(")"):
            raise self.unexpected()
