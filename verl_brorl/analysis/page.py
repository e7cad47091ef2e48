"""The report as one HTML page, with no script and nothing to fetch. All but its first screen is folded away."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader, StrictUndefined

from verl_brorl.analysis import plots
from verl_brorl.analysis.cautions import CAUTION
from verl_brorl.analysis.plots import PANELS_IN_A_ROW, Panel
from verl_brorl.files.transcripts import Example
from verl_brorl.text.terminal import Table


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str = ""
    tables: list[Table] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    transcripts: dict[str, list[Example]] = field(default_factory=dict)  # by run

    @property
    def figures(self) -> list[list[Panel]]:
        """Returns the panels split into rows, each of which is drawn as one figure."""
        return [self.panels[first : first + PANELS_IN_A_ROW] for first in range(0, len(self.panels), PANELS_IN_A_ROW)]


def render_page(methods: Sequence[str], opening: Section, folded: Sequence[Section]) -> str:
    """Returns the report's HTML. The opening has one table, whose title is the verdict."""

    def image(panels: Sequence[Panel]) -> str:
        return b64encode(plots.as_svg(panels, methods)).decode()

    jinja = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    page = jinja.get_template("page.html.jinja")
    return page.render(methods=methods, opening=opening, folded=folded, caution=CAUTION, image=image)
