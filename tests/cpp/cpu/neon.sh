#!/bin/sh
# Cross-compiles the CPU back end and its tests for 64-bit Arm, and runs those of NEON under qemu-user.
# Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
set -eu
cd "$(dirname "$0")/../../.."
out=build/neon
google=/usr/src/googletest
mkdir -p $out
rm -f $out/*.o

compile() {
  aarch64-linux-gnu-g++ -std=c++20 -Iinclude -Isrc -Itests/cpp -I. -I$google/googletest -I$google/googlemock \
    -I$google/googletest/include -I$google/googlemock/include -idirafter /usr/include -DFMT_HEADER_ONLY -fopenmp "$@"
}

# Usage: unite NAME SOURCE...
unite() {
  name=$1
  shift
  printf '#include "%s"\n' "$@" | compile -x c++ -c - -o $out/$name.o
}

# With the flags of src/cpu/simd/CMakeLists.txt.
for level in neon portable; do
  compile -O2 -fwrapv -ffp-contract=fast -fno-math-errno -fno-trapping-math -c src/cpu/simd/$level.cpp -o $out/$level.o
done
sh tests/cpp/cpu/check_symbols.sh aarch64-linux-gnu-nm $out/neon.o $out/portable.o

for folder in src/core src/ir src/ir/builtins src/lower src/target src/cpu tests/cpp/support; do
  unite "$(basename $folder)" $folder/*.cpp
done
unite tests cpu/kernel_test.cpp cpu/routines_test.cpp
unite google src/gtest-all.cc src/gmock-all.cc src/gtest_main.cc
compile $out/*.o -o $out/cpu_test

OMP_WAIT_POLICY=passive qemu-aarch64 -L /usr/aarch64-linux-gnu $out/cpu_test --gtest_filter='*/neon*:CpuKernel.*:CpuPlans.*' "$@"
