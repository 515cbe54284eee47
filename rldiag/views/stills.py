"""Show a widget with its still: the still until a kernel answers, and the widget from then on."""

import uuid
from typing import Any

import ipywidgets as widgets
from IPython.display import display

# A saved notebook keeps a widget's place and not its state, and JupyterLab prefers that to a still in the same
# output. So they are two outputs, and the widget's place stays hidden until there is a widget in it.
HIDES_THE_DEAD = (
    "<style>.jp-OutputArea-child:has(.rldiag-still) + .jp-OutputArea-child:not(:has(.rldiag-live))"
    "{display:none}</style>"
)
HIDES_THE_STILL = "<style>.{0}, .jp-OutputArea-child:has(.{0}) {{display:none !important}}</style>"


def show(widget: widgets.Widget, still: dict[str, Any]) -> None:
    """`still` has text, HTML and an image, by their MIME types."""
    name = f"rldiag-still-{uuid.uuid4().hex[:8]}"
    html = f'<div class="rldiag-still {name}">{HIDES_THE_DEAD}{still["text/html"]}</div>'
    display({**still, "text/html": html}, raw=True)
    switch = widgets.HTML(HIDES_THE_STILL.format(name), layout={"display": "none"})
    display(widgets.VBox([switch, widget]).add_class("rldiag-live"))
