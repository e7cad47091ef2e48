"""The report as one HTML page, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from verl_brorl.analysis.sections import Section
from verl_brorl.analysis.style import COLOURS
from verl_brorl.analysis.table import Table
from verl_brorl.analysis.validations import CAUTION


def render_page(names: Sequence[str], parts: Sequence[Table | Section]) -> str:
    jinja = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    legend = list(zip(names, COLOURS, strict=False))
    page = jinja.get_template("page.html.jinja")
    return page.render(names=names, legend=legend, parts=parts, caution=CAUTION, base64=b64encode)
