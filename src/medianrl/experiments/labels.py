"""Maths between dollars in a label, for figures, LaTeX and the page. Whatever else a label holds stays text."""

import io
import re
from base64 import b64encode
from functools import lru_cache

from markupsafe import Markup

# As in Pandoc, so that two prices are not taken for maths.
_BETWEEN_DOLLARS = re.compile(r"(?<!\\)(\$[^$\s](?:[^$]*[^$\s\\])?\$)(?!\d)")
# Only what both Matplotlib and plain LaTeX typeset. No other command can reach a compiler.
_COMMANDS = """
    alpha beta gamma delta epsilon varepsilon zeta eta theta vartheta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega ell infty nabla partial prime
    star ast times cdot pm div circ leq geq neq approx sim ll gg in to rightarrow leftarrow langle rangle
    lfloor rfloor lceil rceil frac sqrt sum prod log exp min max sin cos tanh hat bar tilde vec dot
    mathrm mathbf mathcal mathit mathsf ldots quad
"""
_COMMAND = rf"\\(?:{'|'.join(_COMMANDS.split())})(?![A-Za-z])|\\[,;%|{{}}]"
_MATHS = re.compile(rf"(?:{_COMMAND}|\^(?!\^)|[\w +*/=<>()\[\]{{}}.,:|!'-])+", re.ASCII)
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After \\ or \midrule, a bracket or a star would be read as an argument.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "†": r"\dag{}", "‡": r"\ddag{}"}
)
_POINTS = 10.5


def pieces(label: str) -> list[tuple[str, bool]]:
    """Each with whether it is maths."""
    parts = _BETWEEN_DOLLARS.split(label)
    return [(part, index % 2 == 1 and _is_maths(part)) for index, part in enumerate(parts) if part]


@lru_cache(maxsize=1024)
def _is_maths(text: str) -> bool:
    if not _MATHS.fullmatch(text[1:-1]):
        return False
    from matplotlib.mathtext import MathTextParser  # slow to import

    try:
        MathTextParser("path").parse(text)
    except ValueError, RecursionError:
        return False
    return True


def for_latex(label: str) -> str:
    return " ".join("".join(part if is_maths else part.translate(_ESCAPES) for part, is_maths in pieces(label)).split())


def for_figure(label: str) -> str:
    lines = (pieces(line) for line in label.split("\n"))
    return "\n".join("".join(part if maths else part.replace("$", r"\$") for part, maths in line) for line in lines)


def for_page(label: object) -> Markup:
    return Markup().join(_picture(part) if is_maths else part for part, is_maths in pieces(str(label)))


@lru_cache(maxsize=1024)
def _picture(maths: str) -> Markup:
    from matplotlib import rc_context
    from matplotlib.font_manager import FontProperties
    from matplotlib.mathtext import math_to_image

    with rc_context({"savefig.transparent": True, "text.parse_math": True, "svg.hashsalt": "medianrl"}):
        depth = math_to_image(maths, svg := io.BytesIO(), FontProperties(size=_POINTS), format="svg")
    picture = b64encode(re.sub(rb"<metadata>.*</metadata>", b"", svg.getvalue(), flags=re.DOTALL)).decode()
    tag = Markup('<img src="data:image/svg+xml;base64,{}" alt="{}" style="vertical-align:{:.1f}pt">')
    return tag.format(picture, maths, -depth)
