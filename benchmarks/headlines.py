"""Draws the README's picture from the README's table. Needs the extra `[plot]`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PICTURE = ROOT / "docs" / "speed" / "headlines.svg"


def headlines():
    """Each row's label, the link to the section that it is from, and its ratio."""
    row = r"^\| \[(.+?)\]\((.+?)\) \| (.+?) \| .+? \| ([\d.]+x) \|$"
    rows = re.findall(row, (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    return [(f"{case}, {device}".replace("`", ""), link, ratio) for case, link, device, ratio in rows]


def draw():
    import matplotlib
    from matplotlib.figure import Figure

    labels, _, texts = zip(*headlines(), strict=True)
    ratios = [float(text.removesuffix("x")) for text in texts]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "anygemm", "font.size": 8})
    picture = Figure((8, 0.17 * len(labels) + 0.3), layout="constrained")
    axes = picture.subplots()
    colours = ["#2a6fb0" if ratio >= 1 else "#d1602f" for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    for position, (ratio, text) in enumerate(zip(ratios, texts, strict=True)):
        axes.annotate(text, (max(ratio, 1), position), (4, 0), textcoords="offset points", va="center")
    axes.set(xscale="log", xlim=(min(ratios) / 1.1, max(ratios) * 1.4), ylim=(len(labels) - 0.5, -0.5))
    axes.axvline(1, color="#7a7f87", linewidth=0.8)
    axes.xaxis.set_visible(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(left=False)
    picture.savefig(PICTURE, metadata={"Date": None})


if __name__ == "__main__":
    draw()
