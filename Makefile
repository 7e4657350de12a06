PYTHON ?= python3
CONFIG ?= resnet.yaml
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: help install compilers convert test lint bench gpu-kit

help:
	@echo "make convert CONFIG=resnet.yaml  Convert; CONFIG is a path, or a name in configs/"
	@echo "make test                        Run the tests; those of the HTML report need chromium on PATH"
	@echo "make compilers                   Add TensorRT-RTX, TVM, OpenVINO, LiteRT, vela and PyAV to .venv (Linux)"
	@echo "make lint                        Run ruff, mypy and the import rules"
	@echo "make bench PHOTOS=DIR            Compare with other quantizers on real models"
	@echo "make gpu-kit PHOTOS=DIR          Build, with no GPU, a folder that checks and times the CUDA kernels"
	@echo "ARGS='...' passes further options to convert, test, bench and gpu-kit."

.venv/pyvenv.cfg .venv-bench/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Quantline needs Python 3.11 or later. Try: make PYTHON=python3.11"; exit 2; }
	$(PYTHON) -m venv $(@D) || { rm -f $@; exit 2; }

.venv/.installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python $(PIP_INSTALL) --editable '.[samples]'
	@touch $@

.venv/.dev: .venv/.installed
	$(BIN)/python $(PIP_INSTALL) --editable '.[samples,dev]'
	@touch $@

.venv/.compilers: .venv/.installed
	$(BIN)/python $(PIP_INSTALL) --editable '.[samples,tensorrt,tvm,openvino,ethos-u,av]'
	@touch $@

.venv-bench/.installed: Makefile pyproject.toml constraints.txt benchmarks/requirements.txt | .venv-bench/pyvenv.cfg
	.venv-bench/bin/python $(PIP_INSTALL) --editable '.[samples,audio,tflite,tvm]' --requirement benchmarks/requirements.txt
	@touch $@

install: .venv/.installed

compilers: .venv/.compilers

# configs/NAME.yaml and NAME_*.yaml belong to samples/NAME, whose 00_init.sh makes what is missing.
convert: install
	@config="$$CONFIG"; \
	[ -f "$$config" ] || [ ! -f "configs/$${config%.yaml}.yaml" ] || config="configs/$${config%.yaml}.yaml"; \
	name=$$(basename "$$config" .yaml); \
	if [ "$$config" -ef "configs/$$name.yaml" ] && [ -f "samples/$${name%%_*}/00_init.sh" ]; then \
		QUANTLINE_PYTHON=$(BIN)/python bash "samples/$${name%%_*}/00_init.sh" || exit; \
	fi; \
	$(BIN)/python -m quantline convert "$$config" $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $${PHOTOS:+--photos "$$PHOTOS"} $(ARGS)

gpu-kit: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks.gpu_kit $${PHOTOS:+--photos "$$PHOTOS"} $(ARGS)

export CONFIG PHOTOS
