import os

import pytest
from hypothesis import HealthCheck, settings

import devices
import gatefuse
from gatefuse import _arrays

# JAX would take most of a GPU that PyTorch and other workers share. Sharding needs several devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        default="cpu,torch_cpu,cuda",
        help="any of cpu, torch_cpu and cuda; emulator needs tools/sanitized_pytest.sh",
    )


def pytest_generate_tests(metafunc):
    for fixture, allowed in (
        ("device", None),
        ("torch_device", ("torch_cpu", "cuda")),
        ("jax_platform", ("cpu", "cuda")),
    ):
        if fixture in metafunc.fixturenames:
            params = [
                pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda"))
                for name in metafunc.config.getoption("devices").split(",")
                if allowed is None or name in allowed
            ]
            metafunc.parametrize(fixture, params, indirect=True)


def pytest_runtest_setup(item):
    # PyTorch is asked, not gatefuse: a broken back end must fail these tests, not skip them.
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture
def device(request, monkeypatch):
    if request.param == "emulator":
        assert gatefuse.backends()["cuda"].startswith("emulator")
        monkeypatch.setattr(_arrays.NUMPY, "__class__", devices.EmulatedCuda)
    if request.param in ("cpu", "emulator"):
        return devices.NumPyDevice()
    return devices.TorchDevice(request.param.removeprefix("torch_"))


@pytest.fixture
def torch_device(request):
    return request.param.removeprefix("torch_")


def pytest_make_parametrize_id(val):
    if isinstance(val, gatefuse.Activation):
        return "-".join([val.name, *(f"{value:g}" for value in val.params.values())])
    if type(val).__name__ == "Path" and hasattr(val, "fused"):
        return f"{val.kernel}-{val.depth_slices}" if val.fused else "unfused"
    if isinstance(val, dict):
        return "-".join(str(value).replace(" ", "") for value in val.values())
    return getattr(val, "name", None)


@pytest.fixture
def guarded(device, monkeypatch):
    """Whatever a fused call allocates, workspace too, starts poisoned and between guard bytes."""
    framework, placed = device.api.Quantized.framework, []
    original = framework.submit

    def empty(self, like, shape, dtype):
        dtype = device.numpy_dtype(like.dtype if dtype is None else dtype)
        placed.append(devices.Placed.output(device, like.shape if shape is None else shape, dtype))
        return placed[-1].tensor

    def submit(self, *arguments):
        original(*arguments)
        while placed:
            placed.pop().read()

    monkeypatch.setattr(type(framework), "empty", empty)
    monkeypatch.setattr(type(framework), "submit", submit)
    return device
