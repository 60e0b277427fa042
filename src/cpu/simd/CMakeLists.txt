# One file for each instruction set. They are optimised in every build type and never merged with other files:
# see vector.hpp.
add_library(fusemm_simd OBJECT portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(fusemm_simd PRIVATE avx2.cpp avx512.cpp)
  set_source_files_properties(avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(
    avx512.cpp PROPERTIES COMPILE_OPTIONS
                          "-mavx512f;-mavx512cd;-mavx512dq;-mavx512bw;-mavx512vl;-mfma;-mprefer-vector-width=512")
  # From Skylake to Comet Lake, a loop is decoded anew on every turn if a jump in it touches a 32-byte boundary.
  include(CheckCXXCompilerFlag)
  set(align_jumps -mbranches-within-32B-boundaries)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(align_jumps -Wa,${align_jumps})
  endif()
  check_cxx_compiler_flag(${align_jumps} FUSEMM_CAN_ALIGN_JUMPS)
  target_compile_options(fusemm_simd PRIVATE -falign-loops=64 $<$<BOOL:${FUSEMM_CAN_ALIGN_JUMPS}>:${align_jumps}>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(fusemm_simd PRIVATE neon.cpp)
  # Its assembly names an architecture, which must hold all that the compiler uses.
  set_source_files_properties(neon.cpp PROPERTIES COMPILE_OPTIONS -march=armv8-a)
endif()
set_target_properties(fusemm_simd PROPERTIES UNITY_BUILD OFF)
target_include_directories(fusemm_simd PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(fusemm_simd PRIVATE fusemm_internal xsimd)
# Integers in a program wrap, and nobody reads errno or the floating-point flags.
target_compile_options(fusemm_simd PRIVATE -O2 -fopenmp-simd -fwrapv -ffp-contract=fast -fno-math-errno
                                           -fno-trapping-math)
# When GCC tunes for some processors, it leaves a lone chain of multiply-adds unfused, which gives other bits.
target_compile_options(fusemm_simd PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)
# Clang's `flatten` goes only one call deep. This has it inline the rest of xsimd too, which would otherwise leave
# functions for the linker to share among instruction sets.
target_compile_options(fusemm_simd PRIVATE "$<$<CXX_COMPILER_ID:Clang>:SHELL:-mllvm -inlinehint-threshold=100000>")
# AddressSanitizer already checks each access. In flattened code, these would take minutes more to compile.
if(FUSEMM_SANITIZE MATCHES "address")
  target_compile_options(fusemm_simd PRIVATE -fno-sanitize=alignment,null,pointer-overflow,object-size,vptr
                                             -fno-sanitize-address-use-after-scope)
endif()
target_sources(fusemm PRIVATE $<TARGET_OBJECTS:fusemm_simd>)
