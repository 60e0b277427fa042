add_executable(cost_model collect.cpp draw.cpp fit.cpp main.cpp samples.cpp)
set_target_properties(cost_model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(cost_model PRIVATE fusemm fusemm_internal)
target_compile_options(cost_model PRIVATE -O1)
