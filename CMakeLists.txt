cmake_minimum_required(VERSION 3.18)
project(lucebox_engine LANGUAGES C)

# A user's newer compiler may know new warnings, which must not stop an install.
option(LUCEBOX_WERROR "Treat warnings as errors" OFF)
option(LUCEBOX_SANITIZE "Build with ASan and UBSan" OFF)

file(GLOB sources CONFIGURE_DEPENDS engine_c/core/*.c engine_c/cpu/*.c)
add_library(lucebox_engine MODULE ${sources} engine_c/cpu/kernels/portable.c)

# Only these files may use newer instructions, so that one build runs on any x86-64.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  foreach(isa avx2 avx512)
    target_sources(lucebox_engine PRIVATE engine_c/cpu/kernels/${isa}.c)
    set_source_files_properties(engine_c/cpu/kernels/${isa}.c PROPERTIES COMPILE_OPTIONS "${${isa}}")
  endforeach()
endif()

set_target_properties(lucebox_engine PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(lucebox_engine PRIVATE engine_c engine_c/include)
# Contraction would let the compiler round one loop differently from another.
target_compile_options(lucebox_engine PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math
  -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wvla)
find_package(Threads REQUIRED)
target_link_libraries(lucebox_engine PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})

if(LUCEBOX_WERROR)
  target_compile_options(lucebox_engine PRIVATE -Werror)
endif()
if(LUCEBOX_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(lucebox_engine PRIVATE ${sanitizers} -g)
  target_link_options(lucebox_engine PRIVATE ${sanitizers})
endif()

install(TARGETS lucebox_engine DESTINATION lucebox/engine)
install(FILES engine_c/include/lucebox.h DESTINATION lucebox/engine)
# The CUDA back end is compiled on the user's machine, from these.
install(DIRECTORY engine_c/core engine_c/cuda engine_c/include DESTINATION lucebox/engine/source
  OPTIONAL)
install(DIRECTORY share DESTINATION lucebox)
