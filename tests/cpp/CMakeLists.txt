find_package(GTest REQUIRED)

# A record from an earlier run would spare a test its tuning.
add_test(NAME empty_cache COMMAND ${CMAKE_COMMAND} -E rm -rf ${PROJECT_BINARY_DIR}/cache)
set_tests_properties(empty_cache PROPERTIES FIXTURES_SETUP empty_cache)

# One test program for each folder of src.
function(fusemm_add_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(${name} PRIVATE fusemm fusemm_internal GTest::gmock GTest::gtest_main)
  # Optimising GoogleTest's templates would take longer than the tests do.
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name})
  # The user's own tuning must not steer a test.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT FUSEMM_CACHE_DIR=${PROJECT_BINARY_DIR}/cache
                                          FIXTURES_REQUIRED empty_cache)
endfunction()

foreach(folder support api cpu gpu ir lower model tune)
  add_subdirectory(${folder})
endforeach()
