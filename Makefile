# The everyday commands. CMake does the work: see CMakePresets.json.
#
#   make demo PRESET=cpu   builds without CUDA though nvcc is there, in build-cpu/
#   make build SETUP=no    installs nothing, for a cluster whose modules provide the libraries

PRESET ?= release
SETUP ?= yes

BUILD := $(if $(filter release,$(PRESET)),build,build-$(PRESET))
PREPARE := $(if $(filter no,$(SETUP)),@:,@bash cmake/setup.sh)

.PHONY: build demo test lint configure
.NOTPARALLEL:

build: configure
	cmake --build $(BUILD) --target dpo_hpc

demo: build
	@bash configs/demo/run.sh $(BUILD)/dpo_hpc

test: configure
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --parallel 2 --output-on-failure --no-tests=error

lint: configure
	$(PREPARE) lint
	@bash cmake/lint.sh $(BUILD)

configure:
	$(PREPARE) build arrow $(if $(findstring cpu,$(PRESET)),,cuda)
	cmake --preset $(PRESET) --log-level=WARNING
