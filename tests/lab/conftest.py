import pytest
from IPython.core.interactiveshell import InteractiveShell

import gpukit
from gpukit.device import timer
from tests.measure.conftest import FakeTimer


@pytest.fixture
def timed(monkeypatch):
    """Experiments write a record, of made-up times."""
    fake = FakeTimer()
    monkeypatch.setattr(timer, "timer", lambda: fake)
    return fake


@pytest.fixture
def cell(tmp_path, monkeypatch, capsys):
    """Runs a cell as JupyterLab does, and gives what it showed. A name of None is a terminal's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpukit.plots.style.as_svg", lambda figure: "<svg/>")
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path / ".ipython"))
    gpukit.load_ipython_extension(shell)

    def run(name, text):
        capsys.readouterr()
        shell.run_cell(text, store_history=True, cell_id=name)
        return capsys.readouterr().out

    run.names = shell.user_ns
    yield run
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
