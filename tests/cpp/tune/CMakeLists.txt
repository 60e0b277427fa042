fusemm_add_test(tune_test key_test.cpp search_test.cpp store_test.cpp threads_test.cpp)
