"""Rendering of the Jinja templates of HTML pages."""

from typing import Any

import jinja2


def render_template(package: str, name: str, **context: Any) -> str:
    """Render `templates/<name>` of `package`. Values in `context` are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name).render(context)
