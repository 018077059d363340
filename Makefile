PYTHON ?= python3
VENV := .venv
OLD_VENV := $(VENV)/paddle-2.6
GPU_VENV := $(VENV)/paddle-gpu
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Warnings are errors, in the install and in all that is compiled on first use.
export PDC_WERROR := 1

# Folders too, so that removing a file counts as a change.
SOURCES := setup.py CMakeLists.txt $(shell find transpiler ops tools csrc -not -path '*__pycache__*')
CXX_FILES := $(shell find csrc tests benchmarks -name '*.cc' -o -name '*.cu' -o -name '*.h')
INSTALLED := $(VENV)/installed
INSTALLED_FOR_DEMO := $(VENV)/installed-for-demo

CUDACXX ?= nvcc
CUDA_TARGETS ?= -arch=native
NVCC := $(CUDACXX) --options-file csrc/cuda/nvcc.options -Icsrc \
  -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror
CORE := build/gpu/libpaddle_collective_core.so
LINK_CUDA := build/gpu/all.o -L$(dir $(CORE)) -lpaddle_collective_core \
  -Xlinker -rpath=$(abspath $(dir $(CORE))),--no-undefined

.PHONY: install demo test full-test device-test gpu-programs gpu-test gpu-bench a-gpu cuda-torch bench lint format clean

install: $(INSTALLED)

# Users run this, so it allows warnings, and its install does not count for the checks.
demo: PDC_WERROR := 0
demo: $(INSTALLED_FOR_DEMO)
	fleetrun --host 127.0.0.1 --nproc_per_node 2 --log_dir build/demo-log examples/digits.py

test: $(INSTALLED) $(OLD_VENV)/installed
	pytest -n 2 --dist loadgroup $(ARGS)

# Also the jobs that are too slow for CI.
full-test: $(INSTALLED) $(OLD_VENV)/installed
	pytest -n 2 --dist loadgroup -m 'not gpu_wheel' $(ARGS)

# Needs nvcc and 6 GB of disk, but no GPU.
device-test: $(INSTALLED) $(GPU_VENV)/installed
	pytest -m gpu_wheel $(ARGS)

# These need a GPU, nvcc and CMake, but no network and no Paddle. The benchmark needs PyTorch.
gpu-test: a-gpu build/gpu/tests
	$(PYTHON) tests/support/gpu_runner.py build/gpu/tests $(ARGS)

gpu-bench: a-gpu cuda-torch build/gpu/binding.so
	$(PYTHON) benchmarks/gpu_kernels.py build/gpu/binding.so $(ARGS)

gpu-programs: build/gpu/tests build/gpu/binding.so

a-gpu:
	@nvidia-smi -L || { echo "nvidia-smi finds no GPU. Without one, run make test."; exit 1; }

cuda-torch:
	@$(PYTHON) -c 'import torch; assert torch.cuda.is_available()' || \
	  { echo "$(PYTHON) has no PyTorch with CUDA. Install one, or pass PYTHON=."; exit 1; }

bench: $(INSTALLED) $(VENV)/peers $(VENV)/openmpi/peer $(VENV)/mpich/peer \
       $(VENV)/oneccl/binding.so
	python benchmarks/run.py $(ARGS)

lint: $(INSTALLED)
	ruff check .
	ruff format --check .
	@clang-format --dry-run --Werror $(CXX_FILES)
	rm -rf build/mypy/paddle_collective && mkdir -p build/mypy/paddle_collective
	cp -r transpiler ops tools build/mypy/paddle_collective
	cp $(VENV)/lib/*/site-packages/paddle_collective/ops/_core.pyi build/mypy/paddle_collective/ops
	cd build/mypy && mypy --config-file $(CURDIR)/pyproject.toml --explicit-package-bases paddle_collective

format: $(INSTALLED)
	ruff format .
	ruff check --fix .
	@clang-format -i $(CXX_FILES)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/dependencies: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q 'setuptools>=77' cmake ninja nanobind
	$(VENV)/bin/pip install -q --no-build-isolation '.[examples,plot,test,lint]'
	touch $@

# A plain install, so that tests meet the package as users do. The C++ build is incremental.
$(INSTALLED) $(INSTALLED_FOR_DEMO): $(VENV)/dependencies $(SOURCES)
	rm -rf build/lib.* build/wheel
	$(VENV)/bin/pip wheel -q --no-build-isolation --no-deps -w build/wheel .
	$(VENV)/bin/pip install -q --no-deps --force-reinstall build/wheel/*.whl
	touch $@ $(INSTALLED_FOR_DEMO)

# Tests start ranks in these environments too. Paddle 2.6.2 crashes with NumPy 2.
$(OLD_VENV)/dependencies: PADDLE := paddlepaddle==2.6.2
$(GPU_VENV)/dependencies: PADDLE := paddlepaddle-gpu==2.6.2 scikit-learn \
  nvidia-nccl-cu12 nvidia-cublas-cu12
$(OLD_VENV)/dependencies $(GPU_VENV)/dependencies: $(VENV)/dependencies
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(PADDLE) 'numpy<2' 'protobuf<7' setuptools filelock platformdirs \
	  msgspec safetensors tqdm xxhash
	touch $@

$(VENV)/%/installed: $(VENV)/%/dependencies $(INSTALLED)
	$(@D)/bin/pip install -q --no-deps --force-reinstall build/wheel/*.whl
	touch $@

$(VENV)/peers: $(VENV)/dependencies
	$(VENV)/bin/pip install -q torch==2.13.0
	$(VENV)/bin/pip install -q deepspeed==0.20.3
	touch $@

# Two MPIs cannot share an environment.
$(VENV)/%/peer: | $(VENV)/dependencies
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $* mpi4py numpy
	touch $@

$(VENV)/oneccl/binding.so: benchmarks/oneccl.cc | $(VENV)/dependencies
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q oneccl-devel impi-devel numpy
	$(CXX) -std=c++17 -O2 -shared -fPIC -Wall -Wextra -Werror -isystem $(@D)/include $< -o $@ \
	  -L$(@D)/lib -l:libccl.so.1 -l:libmpi.so.12

build/gpu/libpaddle_collective_core.so: CMakeLists.txt $(shell find csrc/core -type f)
	cmake -S . -B build/gpu -DPDC_TESTS=ON -DCMAKE_BUILD_TYPE=Release
	cmake --build build/gpu --target paddle_collective_core

build/gpu/all.o: $(shell find csrc/core csrc/cuda -type f)
	mkdir -p $(@D)
	$(NVCC) $(CUDA_TARGETS) -c csrc/cuda/all.cu -o $@

# As one file, like everything else.
build/gpu/tests: build/gpu/all.o $(CORE) $(wildcard tests/cuda/*.* tests/core/*.h)
	$(NVCC) $(CUDA_TARGETS) -Xcompiler -O0 $(addprefix -include ,$(wildcard tests/cuda/*.cc)) tests/core/main.cc $(LINK_CUDA) -o $@

build/gpu/binding.so: benchmarks/gpu_kernels.cc build/gpu/all.o $(CORE)
	$(NVCC) $(CUDA_TARGETS) -shared $< $(LINK_CUDA) -o $@
