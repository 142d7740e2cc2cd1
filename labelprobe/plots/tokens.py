from labelprobe.pages.text import attribution_html, tokens_html  # noqa: F401
