# The package is put together in this folder's build directory, which then works on PYTHONPATH.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3 CONFIG REQUIRED)
fusemm_add_nanobind_notices(${NB_DIR})

set(package ${CMAKE_CURRENT_BINARY_DIR}/fusemm)

# STABLE_ABI takes effect only in a wheel for Python 3.12 or later.
nanobind_add_module(fusemm_python STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN fusemm
                    src/calls.cpp src/checkpoints.cpp src/dlpack.cpp src/graphs.cpp src/guards.cpp
                    src/language.cpp src/module.cpp src/native_work.cpp src/options.cpp src/packed.cpp
                    src/plain_tensors.cpp src/quantized.cpp src/tiling.cpp)
set_target_properties(fusemm_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
target_compile_definitions(fusemm_python PRIVATE FUSEMM_VERSION="${PROJECT_VERSION}")
# The limited API makes calls of what were macros, such as Py_DECREF.
target_compile_options(fusemm_python PRIVATE -fno-plt)
target_link_libraries(fusemm_python PRIVATE fusemm fusemm_internal)
# Only the module's entry point is exported, so that no other library's copy of a symbol replaces ours.
target_link_options(fusemm_python PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

add_custom_target(fusemm_python_sources
                  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/fusemm ${package})
add_dependencies(fusemm_python fusemm_python_sources)

install(TARGETS fusemm_python LIBRARY DESTINATION fusemm COMPONENT python EXCLUDE_FROM_ALL)

# torch.compile finds the back end by its entry point, which an installed wheel has from pyproject.toml.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/fusemm.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: fusemm\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\nfusemm = fusemm.torch:backend\n")
