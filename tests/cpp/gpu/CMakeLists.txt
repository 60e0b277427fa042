# Nearly all their time is NVRTC's, in which a sanitizer sees nothing.
if(NOT FUSEMM_SANITIZE)
  fusemm_add_test(gpu_test resources_test.cpp source_test.cpp)
  target_link_libraries(gpu_test PRIVATE fusemm_test_support)
endif()
