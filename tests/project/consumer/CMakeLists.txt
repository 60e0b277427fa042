cmake_minimum_required(VERSION 3.22)
project(consumer C CXX)

find_package(fusemm 0.1 REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE fusemm::fusemm)

# Exceptions must reach a program that hides its own symbols, as a plug-in does.
add_executable(shared_consumer EXCLUDE_FROM_ALL main.cpp)
set_target_properties(shared_consumer PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(shared_consumer PRIVATE fusemm::shared)

add_executable(static_c_consumer EXCLUDE_FROM_ALL main.c)
target_link_libraries(static_c_consumer PRIVATE fusemm::fusemm)
