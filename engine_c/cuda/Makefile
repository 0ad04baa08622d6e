# Builds the CUDA back end into OUT. The daemon makes its own build, in lucebox/engine/cuda.py.
#
#   make library ARCHS=86    for GPUs of these compute capabilities
#   make emulated            the same sources for the host, against emulator/
#   make twins               the program that compares the emulator's instructions with a GPU's
#   make ceilings            the program that times a GPU's memory and its launches

OUT ?= build
NVCC ?= nvcc
ARCHS ?= 75 80 86 89 90 120

HERE := $(patsubst %/,%,$(dir $(lastword $(MAKEFILE_LIST))))
SOURCES := $(filter-out probes/%,$(patsubst $(HERE)/%,%,$(wildcard $(HERE)/*/*.cu $(HERE)/*.cu)))
HEADERS := $(wildcard $(addprefix $(HERE)/,nvcc.flags *.cuh */*.cuh emulator/*.h \
	../core/*.h ../core/*/*.h ../include/*.h))
INCLUDES := -I$(HERE)/.. -I$(HERE)/../include -I$(HERE)
WARNINGS := -Wall -Wextra -Wno-unknown-pragmas -Wno-missing-field-initializers $(if $(STRICT),-Werror)

# nvcc.flags is shared with the daemon. It forbids contraction, which would let the compiler round
# one kernel differently from another. The last architecture also goes in as PTX, for later GPUs.
NVCCFLAGS = --options-file $(HERE)/nvcc.flags $(INCLUDES) \
	$(foreach a,$(ARCHS),-gencode arch=compute_$(a),code=sm_$(a)) \
	-gencode arch=compute_$(lastword $(ARCHS)),code=compute_$(lastword $(ARCHS)) \
	$(addprefix -Xcompiler ,$(WARNINGS)) \
	$(if $(STRICT),-Werror all-warnings -Xptxas --warn-on-spills)

OPTIMIZE ?= -O1
SANITIZERS ?= -fsanitize=address,undefined -fno-sanitize-recover=all
HOSTFLAGS = -std=c++17 $(INCLUDES) -I$(HERE)/emulator -fPIC -fvisibility=hidden -ffp-contract=off \
	-fno-strict-aliasing -march=x86-64-v3 -g1 $(WARNINGS)
EMULATOR := $(patsubst %.cpp,$(OUT)/emulated/%.o,$(notdir $(wildcard $(HERE)/emulator/*.cpp)))

.PHONY: library emulated twins ceilings
library: $(OUT)/liblucebox_cuda.so
emulated: $(OUT)/liblucebox_emulated.so $(OUT)/emulated_twins $(OUT)/emulated_ceilings
twins: $(OUT)/twins
ceilings: $(OUT)/ceilings

$(OUT)/liblucebox_cuda.so: $(SOURCES:%.cu=$(OUT)/%.o)
	$(NVCC) -shared $^ -o $@

$(OUT)/%.o: $(HERE)/%.cu $(HEADERS)
	@mkdir -p $(@D)
	$(NVCC) $(NVCCFLAGS) -c $< -o $@

$(OUT)/twins $(OUT)/ceilings: $(OUT)/%: $(HERE)/probes/%.cu $(HEADERS)
	@mkdir -p $(@D)
	$(NVCC) $(NVCCFLAGS) $< -o $@

$(OUT)/liblucebox_emulated.so: $(SOURCES:%.cu=$(OUT)/emulated/%.o) $(EMULATOR)
	$(CXX) -shared $(SANITIZERS) $^ -o $@

$(OUT)/emulated_twins $(OUT)/emulated_ceilings: $(OUT)/emulated_%: $(HERE)/probes/%.cu $(EMULATOR)
	$(CXX) $(HOSTFLAGS) $(OPTIMIZE) $(SANITIZERS) $(EMULATOR) -x c++ $< -o $@

$(OUT)/emulated/%.o: $(HERE)/%.cu $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(HOSTFLAGS) $(OPTIMIZE) $(SANITIZERS) -x c++ -c $< -o $@

# The emulator is not what is being checked, and most of the time goes to it.
$(OUT)/emulated/%.o: $(HERE)/emulator/%.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(HOSTFLAGS) -O3 -c $< -o $@
