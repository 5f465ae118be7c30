"""``gpukit lab``: JupyterLab on the notebooks, set up so that links between reports work."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jupyter_server.base.handlers import AuthenticatedFileHandler

from gpukit import files
from gpukit.review.scaffold import copy_notebooks


def start(options: Sequence[str]) -> None:
    """Replace this process with JupyterLab, which gets the options."""
    # JupyterLab starts `python` from PATH, which must be the one that has gpukit.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    root = files.ROOT if files.in_checkout() else copy_notebooks(Path.cwd() / "notebooks").parent
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={root}"]
    start = "" if any(root.glob("*.ipynb")) else "/tree/notebooks"  # The user's own come first.
    command += ["--ContentsManager.files_handler_class=gpukit.run.jupyterlab.Files"]
    command += [f"--LabApp.default_url=/lab{start}", *options]
    os.execve(sys.executable, command, os.environ | {"PATH": path, "JUPYTER_PREFER_ENV_PATH": "1"})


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
