from labelprobe.pages.scan import scan_html, write_scan_page  # noqa: F401
