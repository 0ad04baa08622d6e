cmake_minimum_required(VERSION 3.18)
project(lucebox_engine LANGUAGES C)

# A user's newer compiler may know new warnings, which must not stop an install.
option(LUCEBOX_WERROR "Treat warnings as errors" OFF)
option(LUCEBOX_SANITIZE "Build with ASan and UBSan" OFF)

file(GLOB sources CONFIGURE_DEPENDS engine_c/core/*.c engine_c/cpu/*.c)
add_library(lucebox_engine MODULE ${sources} engine_c/cpu/kernels/portable.c)

# Only these files may use newer instructions, so that one build runs on any CPU of its kind.
function(add_kernel_set name)
  set(file engine_c/cpu/kernels/${name}.c)
  target_sources(lucebox_engine PRIVATE ${file})
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${ARGN}")
  string(TOUPPER ${name} name)
  set_property(SOURCE engine_c/cpu/backend.c APPEND PROPERTY COMPILE_DEFINITIONS WITH_${name})
endfunction()

# The newest sets are left out where the compiler is too old for them.
include(CheckCCompilerFlag)
include(CheckCSourceCompiles)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  check_c_source_compiles([[int main(void) { __asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }]]
    ASSEMBLES_AVXVNNI)
  if(ASSEMBLES_AVXVNNI)
    add_kernel_set(avxvnni ${avx2})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  check_c_compiler_flag(-march=armv8.2-a+dotprod COMPILES_DOTPROD)
  if(COMPILES_DOTPROD)
    # GCC's early scheduling would load a whole block ahead, and spill the sums to make room.
    add_kernel_set(neon -march=armv8.2-a+dotprod $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  endif()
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
  target_compile_options(lucebox_engine PRIVATE ${sanitizers} -g1)
  target_link_options(lucebox_engine PRIVATE ${sanitizers})
endif()

install(TARGETS lucebox_engine DESTINATION lucebox/engine)
# cffi reads the headers, and the CUDA back end is compiled on the user's machine from all of these.
install(DIRECTORY engine_c/core engine_c/cuda engine_c/include DESTINATION lucebox/engine/source)
install(DIRECTORY share DESTINATION lucebox)
