"""Pages are filled in with escaping on, so that the user's text stays text.

Styles are inline, because JupyterLab strips <style> from a notebook that it doesn't trust yet. Colours are
inherited or translucent, so that they suit the light and the dark theme.
"""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_ENVIRONMENT = Environment(
    loader=PackageLoader("rldiag.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def fill(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
