"""``gpukit lab`` gives JupyterLab this handler, so that the index's links to reports work."""

from jupyter_server.base.handlers import AuthenticatedFileHandler


class Files(AuthenticatedFileHandler):
    """JupyterLab's frame for a page sends no Referer, so Jupyter takes it for another site.

    The browser also says where a request began, in a header that no page can set.
    """

    def check_referer(self) -> bool:
        ours = self.request.headers.get("Sec-Fetch-Site") == "same-origin"
        return ours or super().check_referer()
