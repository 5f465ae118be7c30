import shutil
import subprocess

import pytest

HEADER = """
#pragma once
#include <assert.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
typedef float real;
extern cudaDeviceProp properties;  // as if main, in another file, defined it
#define CHECK(call) do { if (cudaError_t e = call) { puts(cudaGetErrorString(e)); exit(1); } } while (0)
"""  # noqa: E501
SOURCE = """
#include <stdexcept>
#include <vector>
#include "project/common.cuh"
#define N 4
__constant__ float table[2][N];
__device__ int calls;
__device__ inline real factor() { return FACTOR; }

template <class T, int STEP> __global__ void scale(T* y, const T* x, int n) {
  extern __shared__ float kept[];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) kept[threadIdx.x] = x[i], y[i] = factor() * kept[threadIdx.x] + STEP;
}
template <int BY> __global__ void count_by() { calls += BY; }
__global__ void count() { atomicAdd(&calls, 1); }
namespace ops { extern "C" __global__ void look_up(float* y, __half more) {
  y[threadIdx.x] = table[1][threadIdx.x] + calls + __half2float(more);
} }

void launch(real* __restrict__ y, const real* x, int n, cudaStream_t stream = 0) {
  scale<real, 0><<<(n + 63) / 64, 64, 256, stream>>>(y, x, n);
  CHECK(cudaGetLastError());
}
static inline void with_block(dim3 block) { count<<<1, block>>>(); }
inline void checked(int block) { count<<<1, block>>>(); CHECK(cudaGetLastError()); }
cudaError_t set_table(const float* from) { return cudaMemcpyToSymbol(table, from, sizeof table); }
int multiprocessors() { return properties.multiProcessorCount; }

inline int next() { static int number = 0; return ++number * FACTOR; }
double total(const float* x, size_t n) { return n ? x[0] + total(x + 1, n - 1) : 0; }
float erf(float a, float b) { return a + b; }  // overloads a library's
template <int BY> struct Text { static int at(const char* text, const int* i) { return text[*i] + BY; } };
int twice(int a) { return 2 * a; }
double twice(double a, const double& b) { return 2 * a * b; }
void gives_up(int how) {
  assert(how != 0);
  if (how == 1) throw std::runtime_error("too large");
  if (how == 2) exit(3);
}
size_t count_of(std::vector<int> all) { return all.size(); }
extern int tile_size;
int elsewhere(int);
int needs_data() { return tile_size; }
namespace far { template <class T> T scaled(T); }
int needs_template() { return far::scaled(1); }
int needs_code() { return elsewhere(1); }
int main() { exit(elsewhere(2)); }
"""  # noqa: E501


@pytest.fixture(scope="session")
def write_project():
    def write(folder):
        (folder / "include" / "project").mkdir(parents=True)
        (folder / "include" / "project" / "common.cuh").write_text(HEADER)
        (folder / "ops.cu").write_bytes(("\ufeff" + SOURCE).replace("\n", "\r\n").encode())
        return folder

    return write


@pytest.fixture
def nvcc():
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")


@pytest.fixture
def git(tmp_path, monkeypatch):
    """Runs git in a new repository, which is also the current folder."""
    (repo := tmp_path / "mon dépôt").mkdir()
    monkeypatch.chdir(repo)

    def run(*words):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    def commit(files):
        for name, text in files.items():
            (repo / name).parent.mkdir(exist_ok=True)
            (repo / name).write_text(text)
        run("add", "-A")
        run("commit", "-qm", "A change")
        return run("rev-parse", "HEAD")

    run("init", "-qb", "main")
    run.commit = commit
    return run
