import gc
import os

import paddle
import platformdirs
import pytest
from hypothesis import Phase, settings

from paddle_collective.transpiler.ir.own_ops import load_ops

# No shrinking: an example builds whole programs, and shrinking one takes minutes.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    phases=[Phase.generate],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _key_outside_the_real_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configuration")
    (folder / "pip").symlink_to(platformdirs.user_config_path("pip"))  # some tests install
    os.environ["XDG_CONFIG_HOME"] = str(folder)


@pytest.fixture(scope="session", autouse=True)
def _static_paddle_and_no_launcher():
    for name in [name for name in os.environ if name.startswith("PADDLE_")]:
        del os.environ[name]
    paddle.enable_static()
    load_ops()
    gc.freeze()  # as in worker.py
