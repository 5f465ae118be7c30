"""What `gpukit new --from` and a Module make of sources that were not written for them."""

import json
from pathlib import Path

import pytest

import gpukit
from gpukit.errors import UsageError
from gpukit.lab import request
from gpukit.review.scaffold import new_experiment


@pytest.mark.parametrize(
    "files",
    [
        {"a.cu": "#include <torch/extension.h>\nvoid f(float* x) {}"},
        {"a.cu": '#include "b.h"\nvoid f(float* x) {}', "b.h": "#include <ATen/ATen.h>"},
        {"a.cu": "#include <vector>\nvoid f(std::vector<float> x) {}"},
    ],
)
def test_what_cannot_be_built_is_refused_with_the_other_way(git, nvcc, files):
    git.commit(files)
    with pytest.raises(UsageError, match=r"gpukit new NAME --call bench\.py:case"):
        new_experiment("change", "a.cu:f")
    assert not Path("change.ipynb").exists()


def test_a_header_is_found_and_the_swept_size_is_no_blank(git, nvcc):
    text = '#include "real.h"\nvoid matvec(real* y, const real* a, int m, int n) {}'
    git.commit({"a.cu": text, "common/real.h": "typedef float real;"})
    new_experiment("change", "a.cu:matvec")
    code = "".join(json.loads(Path("change.ipynb").read_text())["cells"][2]["source"])
    assert 'folder / "common"' in code and "m = FILL_IN" in code and " n = " not in code


def test_a_set_up_that_overwrites_or_ignores_the_swept_size_is_refused():
    def overwrites(n):
        n = 32
        return n

    def ignores(n):
        return 32

    def rounds(n, repeat):
        n = n // 4 * 4
        return n

    cases = [{"n": 8, "repeat": 0}, {"n": 16, "repeat": 1}]
    request.require_that_it_uses(rounds, cases)
    for setup, words in ((overwrites, "overwrites `n`"), (ignores, "never uses `n`")):
        with pytest.raises(UsageError, match=words):
            request.require_that_it_uses(setup, cases)


def test_a_missing_symbol_has_its_real_name_and_events_in_main_do_no_harm(tmp_path):
    (tmp_path / "a.cu").write_text("""#include <cuda.h>
    #include <cuda_runtime.h>
    int ggml_cuda_info(); namespace outer { int inner(int); }
    int first() { int ggml = 1; return ggml + ggml_cuda_info(); }
    int second() { return outer::inner(1); }
    int fine() { return 7; }
    int main() { cudaEvent_t a; float ms; cudaEventCreate(&a); cudaEventRecord(a);
      cudaEventSynchronize(a); cudaEventElapsedTime(&ms, a, a); cudaEventDestroy(a); }""")
    module = gpukit.Module(tmp_path / "a.cu")
    assert module.function("fine")() == 7
    for name, lacking in (("first", "ggml_cuda_info"), ("second", "outer::inner")):
        with pytest.raises(gpukit.CompileError, match=f"needs {lacking}, which"):
            module.function(name)
