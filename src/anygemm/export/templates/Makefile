# `anygemm export` generated this. `make run` builds the example and runs it.
% if kind == "cuda"
NVCC ?= nvcc
NVCCFLAGS ?= -O2
%   set code = "90a" if product.device.capability == 90 else product.device.capability

example: example.cu example_data.h {{ name }}.cu {{ name }}.h
	$(NVCC) $(NVCCFLAGS) -std=c++20 -Xcompiler -Wno-psabi -gencode=arch=compute_{{ code }},code=sm_{{ code }} example.cu {{ name }}.cu $(LDFLAGS) -o $@
% elif kind == "opencl"
CFLAGS ?= -O2 -Wall -Wextra
OPENCL ?= -lOpenCL

example: example.c example_data.h {{ name }}.c {{ name }}.h
	$(CC) $(CFLAGS) example.c {{ name }}.c $(LDFLAGS) $(OPENCL) -lm -o $@
% else
CFLAGS ?= -O2 -Wall -Wextra
# The example's threads are OpenMP's. With `make OPENMP=`, it has just one.
OPENMP ?= -fopenmp

example: example.c example_data.h {{ name }}.o {{ name }}.h
	$(CC) $(CFLAGS) $(OPENMP) example.c {{ name }}.o $(LDFLAGS) -lm -o $@
% endif

run: example
	./example

.PHONY: run
