# The tests build these against an installed fusemm. They are here so that the linters see them.
add_library(consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp ${PROJECT_SOURCE_DIR}/examples/cpp/decode.cpp)
set_target_properties(consumer PROPERTIES UNITY_BUILD OFF)
target_link_libraries(consumer PRIVATE fusemm)
