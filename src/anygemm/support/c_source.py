"""Reads the outline of source in C, C++, OpenCL C or WGSL, without parsing it."""

import re
from collections.abc import Iterator

_COMMENT_OR_LITERAL = re.compile(r"""//.*|(?s:/\*.*?\*/)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")


def blanked(text: str) -> str:
    """Returns as many spaces as the text has characters, with its line ends kept."""
    return re.sub(r"[^\n]", " ", text)


def bare(source: str) -> str:
    """Returns the source with its comments and string literals blanked. Everything else keeps its position."""
    return _COMMENT_OR_LITERAL.sub(lambda found: blanked(found[0]), source)


def without_suffixes(code: str) -> str:
    """Returns the code without the suffixes that give whole numbers their types, as in 16UL and 0x10u."""
    return re.sub(r"(?i)\b(0x[\da-f]+|\d+)[uli]+\b", r"\1", code)


def top_level(source: str) -> Iterator[str]:
    """Cuts the source into whole lines, after each top-level definition, declaration and preprocessor directive.

    Comments go with the piece that follows them. Joined together, the pieces are the source.
    """
    code, start, depth = bare(source), 0, 0
    for line in re.finditer(r"(?:.*\\\n)*.*\n?", code):
        text = line[0].strip()
        if text.startswith("#"):
            is_last = not code[start : line.start()].strip()
        else:
            depth += sum(map(text.count, "({")) - sum(map(text.count, ")}"))
            is_last = depth == 0 and text.endswith((";", "}"))
        if is_last:
            yield source[start : line.end()]
            start = line.end()
    yield source[start:]


def split_list(text: str) -> list[str]:
    """Splits a list of parameters or declarations at the commas that lie in no brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{<") - (character in ")]}>")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def parameter_names(source: str, function: str) -> list[str]:
    """Returns the names of the parameters of a function that the source defines, which have no brackets."""
    parameters = re.findall(rf"\b{function}\(([^()]*)\)\s*\{{", bare(source))[-1]
    return [re.findall(r"\w+", each)[-1] for each in split_list(parameters)]
