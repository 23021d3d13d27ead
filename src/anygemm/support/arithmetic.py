"""Evaluates integer arithmetic that is written as text. The text is parsed, and is never run as code."""

import ast
import re
from collections.abc import Callable, Mapping

Operators = Mapping[type[ast.AST], Callable[..., int]]  # the function for each operator that is allowed

_LONGEST = 200  # characters; a longer expression could nest too deeply for Python's parser
# Python's parser prints warnings about some strings, and about numbers that run into a word, such as 1if.
_NO_WHOLE_NUMBER = re.compile(r"""['".]|\b(?!(?:0[xb][\da-f]+|[\d_]+)\b)\d""", re.IGNORECASE)


def evaluate(text: str, names: Mapping[str, int], operators: Operators) -> int:
    """Returns the value of an expression of whole numbers, `names` and `operators`. Anything else is a ValueError."""

    def value_of(node: ast.AST) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in names:
                return names[name]
            case ast.Name(name):
                raise ValueError(f"{name!r} in {text!r} is unknown; the names are {', '.join(names)}")
            case ast.UnaryOp(operator, operand) if type(operator) in operators:
                return operators[type(operator)](value_of(operand))
            case ast.BoolOp(operator, operands) if type(operator) in operators:
                return operators[type(operator)](map(value_of, operands))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                if type(operator) in operators:
                    return operators[type(operator)](value_of(left), value_of(right))
        raise SyntaxError

    if len(text) > _LONGEST:
        raise ValueError(f"an expression may have {_LONGEST} characters, not {len(text)}")
    try:
        if _NO_WHOLE_NUMBER.search(text):
            raise SyntaxError
        return value_of(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"{text!r} is not arithmetic; write whole numbers and names, with + - * / and ( )") from None
    except ZeroDivisionError:
        raise ValueError(f"{text!r} divides by zero") from None
