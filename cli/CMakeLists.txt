fusemm_find_headers(CLI11 2.1 CLI11::CLI11 CLIUtils/CLI11 v2.4.2
                    f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
find_package(Iconv REQUIRED)

add_executable(fusemm_cli bench.cpp cache.cpp call.cpp configs.cpp devices.cpp explain.cpp info.cpp main.cpp
                          namespaces.cpp overwriting.cpp picture.cpp quantize.cpp random_inputs.cpp
                          roofline.cpp run.cpp table.cpp tile.cpp)
set_target_properties(fusemm_cli PROPERTIES OUTPUT_NAME fusemm RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(fusemm_cli PRIVATE FUSEMM_VERSION="${PROJECT_VERSION}")
target_link_libraries(fusemm_cli PRIVATE fusemm fusemm_internal CLI11::CLI11 Iconv::Iconv ${CMAKE_DL_LIBS})
# All that takes time is in the library, and optimising the rest would add a minute to every build.
target_compile_options(fusemm_cli PRIVATE -O0)

if(SKBUILD)
  install(TARGETS fusemm_cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  install(TARGETS fusemm_cli)
endif()
