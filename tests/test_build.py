"""The installation: its choice of backend, its stubs, its import errors, and leaks."""

import ast
import inspect
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import reference
from sklearn.datasets import load_iris
from threadpoolctl import threadpool_limits

import klr_fast
from klr_fast import _primitives as primitives

PACKAGE = Path(klr_fast.__file__).parent
BACKENDS = klr_fast.build_info()["available_backends"]

FIT = """
import json, klr_fast
from sklearn.datasets import load_iris
X, y = load_iris(return_X_y=True)
model = klr_fast.KLR(C=100, gamma=0.5, tol=1e-12).fit(X[::2], y[::2])
print(json.dumps([klr_fast.build_info()["backend"], model.predict_proba(X[1::2]).tolist()]))
"""
MANY_FITS = """
import gc, klr_fast, psutil
from sklearn.datasets import make_moons
X, y = make_moons(200, noise=0.2, random_state=0)
models = [klr_fast.KLR(), klr_fast.KernelSVC(), klr_fast.KernelRidge(kernel="rbf")]
process = psutil.Process()
for n_fits in (100, 1000):
    for i in range(n_fits):
        models[i % 3].fit(X, y).predict(X)
    gc.collect()
    print(process.memory_info().rss, len(gc.get_objects()), process.num_threads())
"""


def run_python(code, *options, folder=PACKAGE.parent, **variables):
    return subprocess.run(
        [sys.executable, *options, "-c", code],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_whole_fit_under_each_backend(backend):
    result = run_python(FIT, KLR_FAST_BACKEND=backend)
    assert result.returncode == 0, result.stderr
    used, proba = json.loads(result.stdout)
    X, y = load_iris(return_X_y=True)
    K = reference.kernel("rbf", X, X[::2], gamma=0.5)
    assert used == backend
    np.testing.assert_allclose(proba, reference.newton(K[::2], y[::2], 100).proba(K[1::2]), 0, 1e-5)


@pytest.mark.slow
def test_an_unknown_backend_is_refused():
    result = run_python("import klr_fast", KLR_FAST_BACKEND="avx1024")
    assert "ImportError: KLR_FAST_BACKEND='avx1024' cannot run here" in result.stderr


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's /proc/cpuinfo")
def test_backends_follow_the_processor():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "avx512dq", "avx512vl", "avx512bw"}, "avx2": {"avx2", "fma"}}
    assert [name for name in needs if needs[name] <= flags] + ["baseline", "numpy"] == BACKENDS


def test_build_info():
    info = json.loads(json.dumps(klr_fast.build_info()))
    assert info["backend"] == (os.environ.get("KLR_FAST_BACKEND") or BACKENDS[0])
    assert info["versions"]["scipy"] == version("scipy")
    assert info["versions"]["klr_fast"] == klr_fast.__version__
    assert info["threads"] >= 1
    with threadpool_limits(1, user_api="openmp"):
        assert klr_fast.build_info()["threads"] == 1


@pytest.mark.slow
def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "klr_fast", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    # -S keeps an editable install from lending its compiled modules.
    path = os.pathsep.join(sys.path)
    result = run_python("import klr_fast", "-S", folder=tmp_path, PYTHONPATH=path)
    assert result.returncode != 0
    assert "ImportError: klr_fast's compiled modules are missing" in result.stderr
    assert "pip install -e ." in result.stderr


def test_the_stub_matches_the_compiled_functions():
    stub = ast.parse((PACKAGE / "_primitives" / "_baseline.pyi").read_text())
    declared = {
        node.name: [argument.arg for argument in node.args.args]
        for node in stub.body
        if isinstance(node, ast.FunctionDef)
    }
    compiled = {
        name: list(inspect.signature(function).parameters)
        for name, function in vars(primitives.load_backend("baseline")).items()
        if inspect.isroutine(function) and not name.startswith("_")
    }
    assert declared == compiled


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to freed memory")
@pytest.mark.slow
def test_a_thousand_fits_do_not_grow_the_process():
    # Left to adapt this threshold, glibc keeps a few freed megabytes that come and go.
    result = run_python(MANY_FITS, MALLOC_MMAP_THRESHOLD_="65536")
    assert result.returncode == 0, result.stderr
    before, after = np.loadtxt(result.stdout.splitlines())
    memory, objects, threads = after - before
    assert memory < 2**20
    assert objects < 500
    assert threads == 0
