cmake_minimum_required(VERSION 3.22)
project(fusemm VERSION 0.1.0 LANGUAGES CXX)

option(FUSEMM_CLI "Build the fusemm command" ON)
option(FUSEMM_FUZZ "Link the fuzzers with libFuzzer, which needs Clang and FUSEMM_TESTS" OFF)
option(FUSEMM_PYTHON "Build the Python package" OFF)
option(FUSEMM_TESTS "Build the C++ tests" OFF)
option(FUSEMM_WERROR "Treat compiler warnings as errors" OFF)
set(FUSEMM_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The public headers mark what they declare as visible.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON) # It takes a fraction of the time, and is what the tests build.
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

set(model_optimization -O2)
if(FUSEMM_SANITIZE)
  set(model_optimization -Og) # -O2 would take longer to compile than it saves.
  add_compile_options(-fsanitize=${FUSEMM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${FUSEMM_SANITIZE})
endif()
if(FUSEMM_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

include(cmake/dependencies.cmake)

# What code inside the project compiles with. Users of the library see none of it.
add_library(fusemm_internal INTERFACE)
target_include_directories(fusemm_internal INTERFACE src)
target_link_libraries(fusemm_internal INTERFACE dlpack::dlpack fmt::fmt-header-only nlohmann_json::nlohmann_json)
target_compile_options(fusemm_internal INTERFACE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                                                 $<$<BOOL:${FUSEMM_WERROR}>:-Werror>)

add_library(fusemm STATIC)
add_library(fusemm::fusemm ALIAS fusemm)
target_compile_features(fusemm PUBLIC cxx_std_20)
target_include_directories(fusemm PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(fusemm PRIVATE $<BUILD_INTERFACE:fusemm_internal>)
# The Python module and the command each keep only the functions that they reach.
target_compile_options(fusemm PRIVATE -ffunction-sections -fdata-sections)
target_link_options(fusemm_internal INTERFACE LINKER:--gc-sections)

add_subdirectory(src)

# The whole static library, linked again. Exit handlers and the driver's callbacks point into it, so dlclose must
# leave it loaded. Before 1.0, each minor version may change the binary interface.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_library(fusemm_shared SHARED ${exports})
add_library(fusemm::shared ALIAS fusemm_shared)
set_target_properties(
  fusemm_shared PROPERTIES OUTPUT_NAME fusemm EXPORT_NAME shared LINKER_LANGUAGE CXX LINK_DEPENDS ${exports}
                           VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(fusemm_shared PUBLIC cxx_std_20)
target_include_directories(fusemm_shared PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(fusemm_shared PRIVATE -Wl,--whole-archive fusemm -Wl,--no-whole-archive)
target_link_options(fusemm_shared PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)

include(cmake/install.cmake)

if(FUSEMM_CLI)
  add_subdirectory(cli)
endif()

if(FUSEMM_PYTHON)
  add_subdirectory(python)
endif()

if(FUSEMM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/project)
  if(NOT FUSEMM_SANITIZE) # GCC 12 warns of its own std::regex there.
    add_subdirectory(tools/cost_model)
  endif()
endif()
