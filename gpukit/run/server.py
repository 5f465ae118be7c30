"""``gpukit lab`` gives JupyterLab this handler, so that the index's links to reports work."""

from pathlib import Path

from jupyter_server.base.handlers import AuthenticatedFileHandler

from gpukit import files


class Files(AuthenticatedFileHandler):
    """JupyterLab's frame for a page sends no Referer, so Jupyter takes it for another site.

    The browser also says where a request began, in a header that no page can set.
    """

    def check_referer(self) -> bool:
        ours = self.request.headers.get("Sec-Fetch-Site") == "same-origin"
        return ours or super().check_referer()

    def set_headers(self) -> None:
        """Jupyter lets a page run scripts, and therefore takes its links for another site's.

        Our pages need no scripts, so they give those up and keep the login.
        """
        super().set_headers()
        path = Path(self.absolute_path or "")
        if path.suffix == ".html" and not files.is_foreign(path):
            policy = self.content_security_policy
            without_scripts = policy.replace("allow-scripts", "allow-same-origin allow-downloads")
            self.set_header("Content-Security-Policy", without_scripts)
