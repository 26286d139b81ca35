"""The two HTML pages. Each is one document, and its policy lets it talk to this server alone."""

import base64
import hashlib
import re
from typing import Any

from starlette.responses import HTMLResponse

from hoifast.reports import render

POLICY = (
    "default-src 'none'; connect-src 'self'; img-src blob: data:; style-src 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; script-src {scripts}"
)


def page(name: str, review: bool = False, **context: Any) -> HTMLResponse:
    html = render(f"server/page/{name}", review=review, **context)
    digests = [
        base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        for script in re.findall(r"<script[^>]*>(.*?)</script>", html, re.DOTALL)
    ]
    scripts = " ".join(f"'sha256-{digest}'" for digest in digests) or "'none'"
    return HTMLResponse(html, headers={"Content-Security-Policy": POLICY.format(scripts=scripts)})
