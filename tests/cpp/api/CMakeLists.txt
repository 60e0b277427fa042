fusemm_add_test(api_test c_test.cpp cache_test.cpp checkpoint_test.cpp function_test.cpp quantized_test.cpp
                region_test.cpp unfused_test.cpp)
target_link_libraries(api_test PRIVATE fusemm_test_support)
