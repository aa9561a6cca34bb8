PYTHON ?= python3
JOBS ?= $(shell nproc)

.PHONY: dev

# An incremental build into python/burnish, for PYTHONPATH=python. TARGETS adds C tests, such as test_engine.
dev:
	@test -f build/dev/build.ninja || cmake -S . -B build/dev -G Ninja -DBURNISH_PYTHON=ON -DBURNISH_TESTS=ON \
	  -DBURNISH_OUTPUT=$(CURDIR)/python/burnish --log-level=WARNING
	@cmake --build build/dev -j $(JOBS) --target _core burnish_command $(TARGETS)
	@ln -sfn ../../include python/burnish/include
